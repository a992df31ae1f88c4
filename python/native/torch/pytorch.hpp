// What an eager call asks of PyTorch. It goes through Python's C interface, so that one build
// serves every release of PyTorch and needs none to compile. Every function needs the GIL.
#pragma once

#include <array>

#include "exchange.hpp"

namespace faltung::python {

inline nb::str interned(const char* name) {
  return nb::steal<nb::str>(PyUnicode_InternFromString(name));
}

/// The bias may be None.
struct Inputs {
  nb::handle first;
  nb::handle second;
  nb::handle bias;
};

class PyTorch {
 public:
  PyTorch();

  const Exchange& exchange() const { return exchange_; }

  /// No subclass, lazy sign, dispatch mode, transform or tracer has a say in this call.
  bool is_plain(const Inputs& inputs) const;

  /// The same for a backward pass, which also records nothing and asks for every gradient. A tensor
  /// that was not saved is None.
  bool is_plain_backward(const std::array<nb::handle, 3>& tensors) const;

  /// A bit for each input that autograd would track.
  unsigned needed_gradients(const Inputs& inputs) const;

  /// What the user's switches allow for this tensor's device and type.
  MathPolicy math_for(const DLTensor& tensor) const;

  /// Of the type of `like`, which is on `device`.
  nb::object new_tensor(nb::handle like, Device device, nb::handle shape, nb::handle strides) const;

  nb::object sum(nb::handle tensor, nb::handle axes) const { return sum_(tensor, axes); }

 private:
  bool is_plain(nb::handle tensor) const;
  bool is_diverted() const;

  nb::object tensor_class_;
  nb::object parameter_class_;
  Exchange exchange_;
  nb::object is_neg_;
  nb::object new_empty_strided_;
  /// For the CPU and the current GPU. None in a release that lacks them.
  std::array<nb::object, 2> quick_makers_;
  nb::object current_gpu_;
  nb::str dtype_ = interned("dtype");
  nb::object sum_;
  nb::str requires_grad_;
  std::vector<nb::object> diversions_;
  nb::object forward_mode_;
  nb::str current_level_;
  nb::object is_grad_enabled_;
  nb::object asks_for_all_;
  nb::object is_deterministic_;
  nb::object is_cudnn_deterministic_;
  nb::object convolution_precision_;
};

}  // namespace faltung::python
