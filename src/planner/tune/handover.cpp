#include "planner/tune/handover.hpp"

#include "planner/tune/test_runner.hpp"

namespace faltung {

void on_device(const DeviceContext& context, const Problem& problem, const Request& request,
               const std::function<void(const Request&)>& step) {
  const auto run = [&](const Request& now) {
    const std::shared_ptr<void> apart = context.backend.leave_captures_alone();
    step(now);
  };
  if (request.handover == nullptr) return run(request);
  // The program waits for the step, so all that is slow comes first.
  context.backend.inspector();
  compute_references_ahead(problem, request.handover->references);
  request.handover->run([&](const DeviceTurn& turn) {
    Request now = request;
    now.busy_stream = turn.busy_stream;
    now.is_beside_capture = turn.is_beside_capture;
    now.slices = turn.slices;
    run(now);
  });
}

}  // namespace faltung
