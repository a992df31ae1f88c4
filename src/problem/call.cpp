#include "faltung/call.hpp"

#include <utility>

#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"
#include "problem/validation.hpp"

namespace faltung {
namespace {

Operands operands_in(Pass pass, const OperandViews& views) {
  Operands operands;
  for (std::size_t place = 0; place < views.size(); ++place) {
    const auto operand = static_cast<Operand>(place);
    if (const TensorView* view = views[place]) {
      set_operand(operands, operand, describe(*view));
    } else if (operand == Operand::y ||
               (pass == Pass::backward_bias ? operand == Operand::bias : operand < Operand::y)) {
      reject("{} is null, expected a tensor", name_in(pass, operand));
    }
  }
  return operands;
}

Problem problem_in(Pass pass, const OperandViews& views, const Options& options) {
  check_pass(pass);
  const Operands operands = operands_in(pass, views);
  if (pass != Pass::backward_bias) return {pass, operands, options};
  for (auto place = std::size_t(Operand::x2); place < views.size(); ++place) {
    if (views[place] != nullptr)
      reject("backward_bias got {}, expected only dy and db", operand_names[place]);
  }
  return Problem::backward_bias(operands.y.value_or(TensorDesc()),
                                operands.bias.value_or(TensorDesc()), options);
}

}  // namespace

Call::Call(Pass pass, const OperandViews& views, const Options& options)
    : Call(problem_in(pass, views, options), views) {}

Call Call::transposed(const OperandViews& views, const Options& options,
                      const Dims& output_padding) {
  OperandViews swapped = views;
  std::swap(swapped[std::size_t(Operand::x)], swapped[std::size_t(Operand::y)]);
  return {Problem::transposed(operands_in(Pass::forward, views), options, output_padding), swapped};
}

Call::Call(const Problem& problem, const OperandViews& views)
    : problem_(problem), device_(views[std::size_t(output_of(problem.pass()))]->device) {
  for (const OperandEntry& entry : problem_.operands()) {
    const TensorView& view = *views[std::size_t(entry.operand)];
    if (view.device != device_) {
      reject("{} is on {}, expected {} like the output", name_in(problem_.pass(), entry.operand),
             to_string(view.device), to_string(device_));
    }
    tensors_.set_address(entry, const_cast<void*>(view.data));
  }
  check_tensors(problem_, tensors_);
}

}  // namespace faltung
