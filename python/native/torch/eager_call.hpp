// One kind of call of an operator, which Python has described once. Each call then takes only
// addresses and a stream from PyTorch.
#pragma once

#include <atomic>

#include "exchange.hpp"
#include "interpreter.hpp"
#include "tally.hpp"

namespace faltung::python {

using Inputs = std::array<libtorch::TensorInfo, libtorch::most_tensors>;

struct EagerPass {
  Engine engine;
  Problem problem;
  /// For each row of the problem's table, its tensor's place among the inputs or the results.
  std::vector<std::size_t> places;
  std::shared_ptr<Tally> tally;
};

/// Of a signal or an image that is packed, with several positions on each axis. PyTorch gives the
/// results of all such sizes one layout.
std::optional<Layout> layout_of_resizable(const libtorch::TensorInfo& x);

class EagerCall {
 public:
  /// With `is_strict` the engine's errors are raised, and do not send the call to PyTorch.
  EagerCall(Device device, std::vector<EagerPass> passes, bool is_strict)
      : device_(device), passes_(std::move(passes)), is_strict_(is_strict) {}
  /// One that the engine does not take.
  explicit EagerCall(std::shared_ptr<Tally> tally)
      : own_tally_(std::move(tally)), declined_(own_tally_.get()) {}

  libtorch::Results run(const Exchange& exchange, const Interpreter& interpreter,
                        libtorch::Arguments& arguments, const Inputs& inputs);
  /// After a wait, brings the tallies up to date in which tuning was pending.
  void note_picks();

  /// Lets this forward pass stand for those of the layer's other sizes, with results like its own.
  void serve_other_sizes(Layout of_result) { result_layout_ = of_result; }
  bool serves_other_sizes() const { return result_layout_.has_value(); }
  /// For one that serves them. Null if the engine refuses that size.
  std::shared_ptr<EagerCall> resized(const libtorch::TensorInfo& x) const;

 private:
  Device device_;
  std::vector<EagerPass> passes_;
  bool is_strict_ = false;
  std::optional<Layout> result_layout_;
  std::shared_ptr<Tally> own_tally_;
  /// Set once the call goes to PyTorch as a whole.
  std::atomic<Tally*> declined_ = nullptr;
};

}  // namespace faltung::python
