// The calls into Python that a kernel makes now and then.
#pragma once

#include <functional>

#include "../bindings.hpp"
#include "libtorch.hpp"

namespace faltung::python {

class Interpreter {
 public:
  /// Takes its functions from the module faltung.torch._pytorch.
  explicit Interpreter(nb::handle functions);

  /// Runs `work` with the GIL, and out of torch.compile's sight. No Python exception can pass
  /// through PyTorch's dispatcher: a signal's stays set and becomes Interrupted, and any other
  /// becomes Error.
  void call(const std::function<void()>& work) const;

  /// Has the exception that is set raised once Python code runs again.
  static void raise_later();

  /// In the order of the operator's schema. It needs the GIL.
  nb::tuple to_python(const libtorch::Arguments& arguments) const;

  /// Shows `work` under that name in the profiler.
  void profile(const std::string& name, const std::function<void()>& work) const;

 private:
  nb::object adopt_tensors_;
  nb::object profile_;
  nb::object set_compiler_;
};

}  // namespace faltung::python
