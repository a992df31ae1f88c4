// The one-call convolutions: each turns its views into a problem and hands it to its device.
#include <array>

#include "engine/engine_state.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"
#include "problem/validation.hpp"

namespace faltung {
namespace {

// A problem with its addresses, checked and ready to run.
struct Call {
  Problem problem;
  Tensors tensors = {};
  Device device = {};
};

// In a single call the address itself tells the alignment.
TensorDesc describe(const void* data, const TensorDesc& desc) {
  return {desc.dtype, desc.shape, desc.strides, alignment_of(data)};
}

// In the order of Operand, with null for what a call has not.
using Views = std::array<const TensorView*, operand_count>;

Operands describe(const Views& views) {
  Operands operands;
  for (std::size_t place = 0; place < views.size(); ++place) {
    if (const TensorView* view = views[place])
      set_operand(operands, static_cast<Operand>(place), describe(view->data, view->desc));
  }
  return operands;
}

// The views of outputs have been made from tensors that may be written.
void bind(Call& call, const Views& views) {
  const Pass pass = call.problem.pass();
  call.device = views[static_cast<std::size_t>(output_of(pass))]->device;
  for (const OperandEntry& entry : call.problem.operands()) {
    const TensorView& view = *views[static_cast<std::size_t>(entry.operand)];
    if (view.device != call.device) {
      reject("{} is on {}, expected {} like the output", name_in(pass, entry.operand),
             to_string(view.device), to_string(call.device));
    }
    call.tensors.set_address(entry, const_cast<void*>(view.data));
  }
  check_tensors(call.problem, call.tensors);
}

Call call_of(Pass pass, const TensorView& x, const TensorView& w, const TensorView& y,
             const TensorView* bias, const Options& options) {
  const Views views{&x, &w, &y, bias};
  Call call{{pass, describe(views), options}};
  bind(call, views);
  return call;
}

Call bias_call(const TensorView& dy, const TensorView& db, const Options& options) {
  Call call{
      Problem::backward_bias(describe(dy.data, dy.desc), describe(db.data, db.desc), options)};
  bind(call, {nullptr, nullptr, &dy, &db});
  return call;
}

Call transposed_call(const TensorView& x, const TensorView& w, const TensorView* bias,
                     const TensorView& y, const Options& options, const Dims& output_padding) {
  Call call{Problem::transposed(describe(Views{&x, &w, &y, bias}), options, output_padding)};
  bind(call, {&y, &w, &x, bias});
  return call;
}

// One gradient must not land on another, or on an input that only another reads.
void check_apart(const Call& call, std::span<const std::optional<Call>> calls) {
  for (const std::optional<Call>& other : calls) {
    if (other && &*other != &call)
      check_apart(call.problem, call.tensors, other->problem, other->tensors);
  }
}

void run(DeviceState& device, const PolicyPtr& policy, const Call& call, Stream stream) {
  device.check_reach(call.problem, call.tensors, stream);
  device.call(call.problem, policy, call.tensors, stream);
}

}  // namespace

void Engine::forward(const TensorView& x, const TensorView& w, const Tensor& y,
                     const Options& options, Stream stream) {
  run(*state_->open(y.device), policy_, call_of(Pass::forward, x, w, y, nullptr, options), stream);
}

void Engine::forward(const TensorView& x, const TensorView& w, const TensorView& bias,
                     const Tensor& y, const Options& options, Stream stream) {
  run(*state_->open(y.device), policy_, call_of(Pass::forward, x, w, y, &bias, options), stream);
}

void Engine::backward_data(const TensorView& dy, const TensorView& w, const Tensor& dx,
                           const Options& options, Stream stream) {
  run(*state_->open(dx.device), policy_, call_of(Pass::backward_data, dx, w, dy, nullptr, options),
      stream);
}

void Engine::backward_filter(const TensorView& x, const TensorView& dy, const Tensor& dw,
                             const Options& options, Stream stream) {
  run(*state_->open(dw.device), policy_,
      call_of(Pass::backward_filter, x, dw, dy, nullptr, options), stream);
}

void Engine::backward_bias(const TensorView& dy, const Tensor& db, const Options& options,
                           Stream stream) {
  run(*state_->open(db.device), policy_, bias_call(dy, db, options), stream);
}

void Engine::backward(const TensorView& x, const TensorView& w, const TensorView& dy,
                      const Gradients& gradients, const Options& options, Stream stream) {
  if (options.prologue != Prologue{})
    reject("backward got a prologue, expected none: differentiate it separately");
  // Everything is checked before anything runs, so that bad input leaves every gradient as it was.
  const Problem layer(Pass::backward_filter,
                      {describe(x.data, x.desc), TensorDesc::packed(w.desc.dtype, w.desc.shape),
                       describe(dy.data, dy.desc)},
                      options);
  const std::optional<TensorView> db = gradients.db;
  // A pin on the bias gradient asks for a run of its own.
  const bool is_side_output =
      db && gradients.dw && policy_->pins[static_cast<std::size_t>(Pass::backward_bias)].empty();
  std::array<std::optional<Call>, 3> calls;
  if (gradients.dx) {
    expect_tensor("dx", gradients.dx->desc, layer.dtype(), x.desc.shape);
    calls[0] = call_of(Pass::backward_data, *gradients.dx, w, dy, nullptr, options);
  }
  if (gradients.dw) {
    expect_tensor("dw", gradients.dw->desc, layer.dtype(), w.desc.shape);
    calls[1] = call_of(Pass::backward_filter, x, *gradients.dw, dy, is_side_output ? &*db : nullptr,
                       options);
  }
  if (db && !is_side_output) calls[2] = bias_call(dy, *db, options);
  for (const auto& call : calls) {
    if (!call) continue;
    state_->open(call->device)->check_reach(call->problem, call->tensors, stream);
    check_apart(*call, calls);
  }
  for (const auto& call : calls) {
    if (call) state_->open(call->device)->call(call->problem, policy_, call->tensors, stream);
  }
}

void Engine::transposed(const TensorView& x, const TensorView& w, const Tensor& y,
                        const Options& options, const Dims& output_padding, Stream stream) {
  run(*state_->open(y.device), policy_, transposed_call(x, w, nullptr, y, options, output_padding),
      stream);
}

void Engine::transposed(const TensorView& x, const TensorView& w, const TensorView& bias,
                        const Tensor& y, const Options& options, const Dims& output_padding,
                        Stream stream) {
  run(*state_->open(y.device), policy_, transposed_call(x, w, &bias, y, options, output_padding),
      stream);
}

}  // namespace faltung
