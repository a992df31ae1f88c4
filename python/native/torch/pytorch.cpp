#include "pytorch.hpp"

namespace faltung::python {
namespace {

nb::object from_torch(const char* name) { return nb::module_::import_("torch").attr(name); }

// The public functions are Python wrappers of these, and take several times as long.
nb::object from_core(const char* name) { return from_torch("_C").attr(name); }

// What compiled code allocates with. It skips the dispatcher, and so takes half the time.
nb::object quick_maker(const char* name) {
  return nb::getattr(nb::getattr(from_core("_dynamo"), "guards", nb::none()), name, nb::none());
}

bool holds(const nb::object& answer) { return static_cast<bool>(nb::bool_(answer)); }

}  // namespace

PyTorch::PyTorch()
    : tensor_class_(from_torch("Tensor")),
      parameter_class_(from_torch("nn").attr("Parameter")),
      exchange_(tensor_class_),
      is_neg_(tensor_class_.attr("is_neg")),
      new_empty_strided_(tensor_class_.attr("new_empty_strided")),
      quick_makers_{quick_maker("_empty_strided_cpu"), quick_maker("_empty_strided_cuda")},
      current_gpu_(nb::getattr(from_torch("_C"), "_cuda_getDevice", nb::none())),
      sum_(tensor_class_.attr("sum")),
      requires_grad_(interned("requires_grad")),
      diversions_{from_core("_len_torch_dispatch_stack"),
                  from_core("_are_functorch_transforms_active"), from_core("_is_tracing")},
      forward_mode_(from_torch("autograd").attr("forward_ad")),
      current_level_(interned("_current_level")),
      is_grad_enabled_(from_torch("is_grad_enabled")),
      asks_for_all_(from_torch("autograd")
                        .attr("Variable")
                        .attr("_execution_engine")
                        .attr("is_checkpoint_valid")),
      is_deterministic_(from_core("_get_deterministic_algorithms")),
      is_cudnn_deterministic_(from_core("_get_cudnn_deterministic")),
      convolution_precision_(
          nb::module_::import_("functools")
              .attr("partial")(from_core("_get_fp32_precision_getter"), "cuda", "conv")) {}

bool PyTorch::is_plain(nb::handle tensor) const {
  return (tensor.type().is(tensor_class_) || tensor.type().is(parameter_class_)) &&
         !holds(is_neg_(tensor));
}

bool PyTorch::is_diverted() const {
  return std::ranges::any_of(diversions_, [](const auto& is_on) { return holds(is_on()); }) ||
         nb::cast<int>(forward_mode_.attr(current_level_)) >= 0;
}

bool PyTorch::is_plain(const Inputs& inputs) const {
  return !is_diverted() && is_plain(inputs.first) && is_plain(inputs.second) &&
         (inputs.bias.is_none() || is_plain(inputs.bias));
}

bool PyTorch::is_plain_backward(const std::array<nb::handle, 3>& tensors) const {
  return !is_diverted() && !holds(is_grad_enabled_()) && holds(asks_for_all_()) &&
         std::ranges::all_of(tensors,
                             [&](nb::handle one) { return one.is_none() || is_plain(one); });
}

unsigned PyTorch::needed_gradients(const Inputs& inputs) const {
  if (!holds(is_grad_enabled_())) return 0;
  unsigned bits = 0;
  for (const nb::handle tensor : {inputs.first, inputs.second, inputs.bias})
    bits = 2 * bits + (!tensor.is_none() && holds(tensor.attr(requires_grad_)) ? 1 : 0);
  return bits;
}

MathPolicy PyTorch::math_for(const DLTensor& tensor) const {
  const bool is_on_gpu = tensor.device.device_type == kDLCUDA;
  const bool is_f32 = tensor.dtype.code == kDLFloat && tensor.dtype.bits == 32;
  return {.allow_tf32 =
              is_on_gpu && is_f32 && nb::cast<std::string_view>(convolution_precision_()) == "tf32",
          .deterministic =
              holds(is_deterministic_()) || (is_on_gpu && holds(is_cudnn_deterministic_()))};
}

nb::object PyTorch::new_tensor(nb::handle like, Device device, nb::handle shape,
                               nb::handle strides) const {
  const bool is_on_gpu = device != Device::cpu();
  const nb::object& maker = quick_makers_[is_on_gpu ? 1 : 0];
  if (maker.is_none() || (is_on_gpu && nb::cast<int>(current_gpu_()) != device.index)) {
    return new_empty_strided_(like, shape, strides);
  }
  return maker(shape, strides, like.attr(dtype_));
}

}  // namespace faltung::python
