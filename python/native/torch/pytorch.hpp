// What a call asks of PyTorch. It goes through Python's C interface, so that one build serves every
// release of PyTorch and needs none to compile. Every function needs the GIL.
#pragma once

#include "call_key.hpp"

namespace faltung::python {

class PyTorch {
 public:
  /// Takes its functions from the module faltung.torch._pytorch.
  explicit PyTorch(nb::handle functions);

  const Exchange& exchange() const { return exchange_; }

  /// Adds the user's settings that a convolution on the tensor's device depends on.
  void add_switches(CallKey& key, const DLTensor& tensor) const;

  nb::object new_tensor(Device device, nb::handle dtype, nb::handle shape,
                        nb::handle strides) const;

  /// TorchScript's tracer records what PyTorch's kernel calls, and would take our result for a
  /// constant.
  bool is_tracing() const { return is_tracing_().is(Py_True); }

  bool is_profiling() const { return is_profiling_().is(Py_True); }
  /// Shows `work` under that name in the profiler.
  void profile(const std::string& name, const std::function<void()>& work) const;

  /// Keeps torch.compile from tracing the Python functions that are called during its life.
  class Uncompiled {
   public:
    explicit Uncompiled(const PyTorch& torch)
        : set_compiler_(torch.set_compiler_), compiler_(set_compiler_(nb::none())) {}
    Uncompiled(const Uncompiled&) = delete;
    Uncompiled& operator=(const Uncompiled&) = delete;
    ~Uncompiled();

   private:
    nb::handle set_compiler_;
    nb::object compiler_;
  };

 private:
  Exchange exchange_;
  nb::tuple cpu_switches_;
  nb::tuple gpu_switches_;
  nb::object new_on_cpu_;
  nb::object new_on_current_gpu_;
  nb::object new_on_gpu_;
  nb::object current_gpu_;
  nb::object is_tracing_;
  nb::object is_profiling_;
  nb::object profile_;
  nb::object set_compiler_;
};

}  // namespace faltung::python
