#include "pytorch.hpp"

namespace faltung::python {

PyTorch::PyTorch(nb::handle functions)
    : exchange_(functions.attr("Tensor")),
      cpu_switches_(functions.attr("CPU_SWITCHES")),
      gpu_switches_(functions.attr("GPU_SWITCHES")),
      new_on_cpu_(functions.attr("new_on_cpu")),
      new_on_current_gpu_(functions.attr("new_on_current_gpu")),
      new_on_gpu_(functions.attr("new_on_gpu")),
      current_gpu_(functions.attr("current_gpu")),
      is_tracing_(functions.attr("is_tracing")),
      is_profiling_(functions.attr("is_profiling")),
      profile_(functions.attr("profile")),
      set_compiler_(functions.attr("set_compiler")) {}

void PyTorch::add_switches(CallKey& key, const DLTensor& tensor) const {
  for (const nb::handle read : tensor.device.device_type == kDLCPU ? cpu_switches_ : gpu_switches_)
    key.add_value(read());
}

nb::object PyTorch::new_tensor(Device device, nb::handle dtype, nb::handle shape,
                               nb::handle strides) const {
  if (device == Device::cpu()) return new_on_cpu_(shape, strides, dtype);
  if (nb::cast<int>(current_gpu_()) == device.index)
    return new_on_current_gpu_(shape, strides, dtype);
  return new_on_gpu_(shape, strides, dtype, device.index);
}

void PyTorch::profile(const std::string& name, const std::function<void()>& work) const {
  const nb::object span = profile_(name);
  const auto end = [&] { span.attr("__exit__")(nb::none(), nb::none(), nb::none()); };
  span.attr("__enter__")();
  try {
    work();
  } catch (...) {
    const nb::error_scope waiting;
    end();
    throw;
  }
  end();
}

PyTorch::Uncompiled::~Uncompiled() {
  if (compiler_.is_none()) return;
  const nb::error_scope waiting;
  Py_XDECREF(PyObject_CallOneArg(set_compiler_.ptr(), compiler_.ptr()));
}

}  // namespace faltung::python
