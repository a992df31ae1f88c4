#include "eager_call.hpp"

#include <fmt/core.h>

namespace faltung::python {
namespace {

// Makes the pass's results, and returns the addresses for its run.
Tensors addresses_for(const EagerPass& pass, Device device, const Inputs& inputs,
                      libtorch::Results& results) {
  Tensors tensors;
  for (auto place = pass.places.begin(); const OperandEntry& entry : pass.problem.operands()) {
    const std::size_t at = *place++;
    void* address = inputs.at(at).address;
    if (entry.is_written()) {
      results.at(at) = {entry.desc, device};
      address = results.at(at).address();
      prepare_to_fill({address, entry.desc, device});
    }
    tensors.set_address(entry, address);
  }
  return tensors;
}

void add_results_of(const EagerPass& pass, libtorch::Mask& mask) {
  for (auto place = pass.places.begin(); const OperandEntry& entry : pass.problem.operands())
    mask.at(*place++) |= entry.is_written();
}

TensorDesc resized_to(TensorDesc desc, const libtorch::TensorInfo& x) {
  desc.shape = dims_from("x", {x.shape.begin(), x.shape.end()});
  desc.strides = dims_from("x", {x.strides.begin(), x.strides.end()});
  return desc;
}

}  // namespace

std::optional<Layout> layout_of_resizable(const libtorch::TensorInfo& x) {
  const std::size_t rank = x.shape.size();
  if (rank < 3 || rank > 4 || std::ranges::min(x.shape.subspan(2)) < 2) return std::nullopt;
  const TensorDesc desc = resized_to({}, x);
  for (const Layout layout : {Layout::nchw, Layout::nhwc}) {
    if (desc.strides == TensorDesc::packed(desc.dtype, desc.shape, layout).strides) return layout;
  }
  return std::nullopt;
}

libtorch::Results EagerCall::run(const Exchange& exchange, const Interpreter& interpreter,
                                 libtorch::Arguments& arguments, const Inputs& inputs) {
  libtorch::Results results;
  libtorch::Mask left{};
  for (std::size_t at = 0; at < passes_.size() && declined_ == nullptr; ++at) {
    EagerPass& pass = passes_[at];
    try {
      const Stream stream = exchange.current_stream(device_);
      const Plan plan = pass.engine.plan_for_call(pass.problem, device_, stream);
      if (is_host(plan.candidate())) {
        add_results_of(pass, left);
      } else if (const Tensors tensors = addresses_for(pass, device_, inputs, results);
                 libtorch::is_profiling()) {
        interpreter.profile(fmt::format("faltung::{} {}", to_string(pass.problem.pass()),
                                        to_string(plan.candidate())),
                            [&] { plan.run(tensors, stream); });
      } else {
        plan.run(tensors, stream);
      }
      pass.tally->count(plan);
    } catch (const Error& error) {
      if (is_strict_) throw;
      pass.tally->set_refusal(error.what());
      declined_ = pass.tally.get();
    }
  }
  if (Tally* const tally = declined_) {
    tally->count_delegation();
    results = {};
    return libtorch::own_kernel(arguments);
  }
  if (left == libtorch::Mask{}) return results;
  if (arguments.mask) arguments.mask = left;
  libtorch::Results rest = libtorch::own_kernel(arguments);
  for (std::size_t at = 0; at < left.size(); ++at) {
    if (left.at(at)) results.at(at) = std::move(rest.at(at));
  }
  return results;
}

std::shared_ptr<EagerCall> EagerCall::resized(const libtorch::TensorInfo& x) const {
  std::vector<EagerPass> passes = passes_;
  Problem& problem = passes.front().problem;
  Operands operands{.x = resized_to(problem.x(), x), .w = problem.w(), .bias = problem.bias()};
  try {
    const Dims shape = Problem(Pass::forward, operands, problem.options()).y().shape;
    operands.y = TensorDesc::packed(problem.dtype(), shape, result_layout_.value_or(Layout::nchw));
    problem = Problem(Pass::forward, operands, problem.options());
  } catch (const InvalidArgument&) {
    return nullptr;
  }
  return std::make_shared<EagerCall>(device_, std::move(passes), is_strict_);
}

void EagerCall::note_picks() {
  for (EagerPass& pass : passes_) {
    const std::optional<Plan> last = pass.tally->totals().plan;
    if (last && last->is_pending() && last->problem() == pass.problem)
      pass.tally->count(pass.engine.plan_for_call(pass.problem, device_, {}), 0);
  }
}

}  // namespace faltung::python
