// The one-call convolutions: each turns its views into a Call and hands that to its device.
#include <algorithm>
#include <array>

#include "engine/engine_state.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/validation.hpp"

namespace faltung {
namespace {

Call call_of(Pass pass, const TensorView& x, const TensorView& w, const TensorView& y,
             const TensorView* bias, const Options& options) {
  return {pass, {&x, &w, &y, bias}, options};
}

Call bias_call(const TensorView& dy, const TensorView& db, const Options& options) {
  return {Pass::backward_bias, {nullptr, nullptr, &dy, &db}, options};
}

// One gradient must not land on another, or on an input that only another reads.
void check_apart(const Call& call, std::span<const std::optional<Call>> calls) {
  for (const std::optional<Call>& other : calls) {
    if (other && &*other != &call)
      check_apart(call.problem(), call.tensors(), other->problem(), other->tensors());
  }
}

}  // namespace

void Engine::run(const Call& call, Stream stream) {
  DeviceState& device = *state_->open(call.device());
  device.check_reach(call.problem(), call.tensors(), stream);
  device.call(call.problem(), policy_, call.tensors(), stream);
}

void Engine::forward(const TensorView& x, const TensorView& w, const Tensor& y,
                     const Options& options, Stream stream) {
  run(call_of(Pass::forward, x, w, y, nullptr, options), stream);
}

void Engine::forward(const TensorView& x, const TensorView& w, const TensorView& bias,
                     const Tensor& y, const Options& options, Stream stream) {
  run(call_of(Pass::forward, x, w, y, &bias, options), stream);
}

void Engine::backward_data(const TensorView& dy, const TensorView& w, const Tensor& dx,
                           const Options& options, Stream stream) {
  run(call_of(Pass::backward_data, dx, w, dy, nullptr, options), stream);
}

void Engine::backward_filter(const TensorView& x, const TensorView& dy, const Tensor& dw,
                             const Options& options, Stream stream) {
  run(call_of(Pass::backward_filter, x, dw, dy, nullptr, options), stream);
}

void Engine::backward_bias(const TensorView& dy, const Tensor& db, const Options& options,
                           Stream stream) {
  run(bias_call(dy, db, options), stream);
}

void Engine::backward(const TensorView& x, const TensorView& w, const TensorView& dy,
                      const Gradients& gradients, const Options& options, Stream stream) {
  if (options.prologue.activation != Activation::none ||
      options.prologue.padding_mode != PaddingMode::zeros ||
      std::ranges::any_of(options.prologue.upsample,
                          [](std::int64_t factor) { return factor != 1; }))
    reject("backward got a prologue, expected none: differentiate it separately");
  // Everything is checked before anything runs, so that bad input leaves every gradient as it was.
  const Problem layer(Pass::backward_filter,
                      {describe(x), TensorDesc::packed(w.desc.dtype, w.desc.shape), describe(dy)},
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
    state_->open(call->device())->check_reach(call->problem(), call->tensors(), stream);
    check_apart(*call, calls);
  }
  for (const auto& call : calls) {
    if (call) state_->open(call->device())->call(call->problem(), policy_, call->tensors(), stream);
  }
}

void Engine::transposed(const TensorView& x, const TensorView& w, const Tensor& y,
                        const Options& options, const Dims& output_padding, Stream stream) {
  const TensorView out = y;
  run(Call::transposed({&x, &w, &out}, options, output_padding), stream);
}

void Engine::transposed(const TensorView& x, const TensorView& w, const TensorView& bias,
                        const Tensor& y, const Options& options, const Dims& output_padding,
                        Stream stream) {
  const TensorView out = y;
  run(Call::transposed({&x, &w, &out, &bias}, options, output_padding), stream);
}

}  // namespace faltung
