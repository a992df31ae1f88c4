// The one-call convolutions: each turns its views into a problem and hands it to its device.
#include <array>

#include "engine/engine_state.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"
#include "problem/overlap.hpp"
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

TensorDesc describe(const TensorView& view) { return describe(view.data, view.desc); }
TensorDesc describe(const Tensor& tensor) { return describe(tensor.data, tensor.desc); }

std::optional<TensorDesc> describe(const TensorView* view) {
  return view == nullptr ? std::nullopt : std::optional(describe(*view));
}

// `inputs` is in the order of Operand, with null for what the pass does not read.
void bind(Call& call, const std::array<const TensorView*, 4>& inputs, const Tensor& out) {
  call.tensors.out = out.data;
  call.device = out.device;
  for (const Operand operand : all_operands) {
    const TensorView* input = inputs[static_cast<std::size_t>(operand)];
    if (input == nullptr) continue;
    if (input->device != out.device) {
      reject("{} is on {}, expected {} like the output", name_in(call.problem.pass(), operand),
             to_string(input->device), to_string(out.device));
    }
    call.tensors.*input_slot(operand) = input->data;
  }
  check_tensors(call.problem, call.tensors);
}

Call forward_call(const TensorView& x, const TensorView& w, const TensorView* bias, const Tensor& y,
                  const Options& options) {
  Call call{{Pass::forward, {describe(x), describe(w), describe(y), describe(bias)}, options}};
  bind(call, {&x, &w, nullptr, bias}, y);
  return call;
}

Call data_call(const TensorView& dy, const TensorView& w, const Tensor& dx,
               const Options& options) {
  Call call{{Pass::backward_data, {describe(dx), describe(w), describe(dy)}, options}};
  bind(call, {nullptr, &w, &dy, nullptr}, dx);
  return call;
}

Call filter_call(const TensorView& x, const TensorView& dy, const Tensor& dw,
                 const Options& options) {
  Call call{{Pass::backward_filter, {describe(x), describe(dw), describe(dy)}, options}};
  bind(call, {&x, nullptr, &dy, nullptr}, dw);
  return call;
}

Call bias_call(const TensorView& dy, const Tensor& db, const Options& options) {
  Call call{Problem::backward_bias(describe(dy), describe(db), options)};
  bind(call, {nullptr, nullptr, &dy, nullptr}, db);
  return call;
}

Call transposed_call(const TensorView& x, const TensorView& w, const TensorView* bias,
                     const Tensor& y, const Options& options, const Dims& output_padding) {
  Call call{Problem::transposed({describe(x), describe(w), describe(y), describe(bias)}, options,
                                output_padding)};
  bind(call, {nullptr, &w, &x, bias}, y);
  return call;
}

void run(DeviceState& device, const PolicyPtr& policy, const Call& call, Stream stream) {
  device.check_reach(call.problem, call.tensors, stream);
  device.call(call.problem, policy, call.tensors, stream);
}

// One gradient must not land on another, or on an input that only another reads.
void check_apart(const std::optional<Call>& first, const std::optional<Call>& second) {
  if (!first || !second || &first == &second) return;
  const Call& writer = *first;
  const Call& other = *second;
  for (const Operand operand : all_operands) {
    const TensorDesc* desc = find_operand(other.problem, operand);
    if (desc == nullptr) continue;
    const void* address =
        reads(other.problem, operand) ? other.tensors.*input_slot(operand) : other.tensors.out;
    if (overlap(writer.tensors.out, writer.problem.output(), address, *desc)) {
      reject("the output {} overlaps {}, expected separate memory",
             name_in(writer.problem.pass(), output_of(writer.problem.pass())),
             name_in(other.problem.pass(), operand));
    }
  }
}

}  // namespace

void Engine::forward(const TensorView& x, const TensorView& w, const Tensor& y,
                     const Options& options, Stream stream) {
  run(*state_->open(y.device), policy_, forward_call(x, w, nullptr, y, options), stream);
}

void Engine::forward(const TensorView& x, const TensorView& w, const TensorView& bias,
                     const Tensor& y, const Options& options, Stream stream) {
  run(*state_->open(y.device), policy_, forward_call(x, w, &bias, y, options), stream);
}

void Engine::backward_data(const TensorView& dy, const TensorView& w, const Tensor& dx,
                           const Options& options, Stream stream) {
  run(*state_->open(dx.device), policy_, data_call(dy, w, dx, options), stream);
}

void Engine::backward_filter(const TensorView& x, const TensorView& dy, const Tensor& dw,
                             const Options& options, Stream stream) {
  run(*state_->open(dw.device), policy_, filter_call(x, dy, dw, options), stream);
}

void Engine::backward_bias(const TensorView& dy, const Tensor& db, const Options& options,
                           Stream stream) {
  run(*state_->open(db.device), policy_, bias_call(dy, db, options), stream);
}

void Engine::backward(const TensorView& x, const TensorView& w, const TensorView& dy,
                      const Gradients& gradients, const Options& options, Stream stream) {
  // Everything is checked before anything runs, so that bad input leaves every gradient as it was.
  const Problem layer(Pass::backward_filter,
                      {describe(x), TensorDesc::packed(w.desc.dtype, w.desc.shape), describe(dy)},
                      options);
  std::array<std::optional<Call>, 3> calls;
  if (gradients.dx) {
    expect_tensor("dx", gradients.dx->desc, layer.dtype(), x.desc.shape);
    calls[0] = data_call(dy, w, *gradients.dx, options);
  }
  if (gradients.dw) {
    expect_tensor("dw", gradients.dw->desc, layer.dtype(), w.desc.shape);
    calls[1] = filter_call(x, dy, *gradients.dw, options);
  }
  if (gradients.db) calls[2] = bias_call(dy, *gradients.db, options);
  for (const auto& call : calls) {
    if (call) state_->open(call->device)->check_reach(call->problem, call->tensors, stream);
    for (const auto& other : calls) check_apart(call, other);
  }
  const auto& [data, filter, bias] = calls;
  if (data) state_->open(data->device)->call(data->problem, policy_, data->tensors, stream);
  if (filter) {
    // A pin on the bias gradient asks for a run of its own.
    BiasGradient along;
    if (bias && policy_->pins[static_cast<std::size_t>(Pass::backward_bias)].empty())
      along = {bias->tensors.out, effective_stride(bias->problem.output(), 0)};
    if (state_->open(filter->device)
            ->call(filter->problem, policy_, filter->tensors, stream, along))
      return;
  }
  if (bias) state_->open(bias->device)->call(bias->problem, policy_, bias->tensors, stream);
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
