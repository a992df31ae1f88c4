#include "host_kernel.hpp"

#include <array>

#include "../callbacks.hpp"

namespace faltung::python {
namespace {

// PyTorch refuses work with a RuntimeError. Anything else comes from a signal handler.
template <class Call>
auto call_pytorch(const Call& call) {
  const nb::gil_scoped_acquire acquire;
  try {
    return call();
  } catch (nb::python_error& error) {
    if (error.matches(PyExc_RuntimeError)) throw Error(nb::str(error.value()).c_str());
    error.restore();
    throw Interrupted("PyTorch's kernel was interrupted");
  }
}

nb::object tensor_at(const Tensors& tensors, const OperandEntry& entry, Device device) {
  const std::array inputs{tensors.x, tensors.w, tensors.dy, tensors.bias};
  const void* output = entry.role == Role::output ? tensors.out : tensors.db;
  const void* address =
      entry.is_written() ? output : inputs.at(static_cast<std::size_t>(entry.operand));
  const TensorDesc& desc = entry.desc;
  const std::vector<std::size_t> shape(desc.shape.begin(), desc.shape.end());
  using Code = nb::dlpack::dtype_code;
  const nb::dlpack::dtype dtype{
      std::uint8_t(desc.dtype == DType::bf16 ? Code::Bfloat : Code::Float),
      std::uint8_t(8 * size_of(desc.dtype)), 1};
  const int type = device == Device::cpu() ? nb::device::cpu::value : nb::device::cuda::value;
  return nb::cast(
      nb::ndarray<nb::pytorch>(const_cast<void*>(address), shape.size(), shape.data(), nb::handle(),
                               integers_from(desc.strides).data(), dtype, type, device.index),
      nb::rv_policy::reference);
}

HostKernel::Run bind_to(nb::handle bind, const Problem& problem, const Tensors& tensors,
                        Device device, bool keeps_results) {
  std::vector<nb::object> operands(4, nb::none());
  for (const OperandEntry& entry : problem.operands())
    operands.at(static_cast<std::size_t>(entry.operand)) = tensor_at(tensors, entry, device);
  const Options& options = problem.options();
  const nb::tuple geometry =
      nb::make_tuple(integers_from(options.stride), integers_from(options.padding.before),
                     integers_from(options.dilation), options.groups);
  return [run = share(bind(to_string(problem.pass()), operands, geometry, keeps_results))](
             Stream stream) {
    call_pytorch([&] { nb::handle(run.get())(std::bit_cast<std::uintptr_t>(stream.handle)); });
  };
}

}  // namespace

Engine with_host(const Engine& engine, const std::string& name, nb::handle bind) {
  const auto bind_in_python = [function = share(bind)](const auto&... arguments) {
    return call_pytorch([&] { return bind_to(function.get(), arguments...); });
  };
  return engine.with({.host = std::make_shared<HostKernel>(HostKernel{name, bind_in_python})});
}

}  // namespace faltung::python
