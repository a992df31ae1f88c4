// A selection on a thread of its own compiles and plans there. It hands each step that needs the
// device to a thread of the program, between two of whose calls the device is free.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "planner/device_context.hpp"
#include "planner/request.hpp"
#include "planner/verify/spot_reference.hpp"

namespace faltung {

/// What the thread that runs a step brings to it. The fields are those of a Request.
struct DeviceTurn {
  std::optional<Stream> busy_stream = {};
  bool is_beside_capture = false;
  Slices* slices = nullptr;
};

class Handover {
 public:
  using Step = std::function<void(const DeviceTurn&)>;

  virtual ~Handover() = default;
  /// Returns when a turn has run the step to its end, and throws the Error that it threw. After
  /// Paused, it runs again in a later turn. Throws Interrupted.
  virtual void run(const Step& step) = 0;

  const std::shared_ptr<References> references = std::make_shared<References>();
};

/// Runs a step that times or checks plans of the problem, here or by the request's handover.
void on_device(const DeviceContext& context, const Problem& problem, const Request& request,
               const std::function<void(const Request&)>& step);

}  // namespace faltung
