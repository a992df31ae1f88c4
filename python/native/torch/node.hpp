// The two halves of the torch.autograd.Function behind an eager call. PyTorch's own kind of node
// would tie the build to one of its releases.
#pragma once

#include "eager_call_cache.hpp"

namespace faltung::python {

class Node {
 public:
  /// `gradients(context, first, second, grad)` takes each backward pass that is not plain.
  Node(const PyTorch& torch, EagerCallCache& passes, nb::callable gradients);

  /// `description` is a EagerCall and an Origin, as _describe.py defines it.
  nb::object forward(nb::handle context, nb::handle first, nb::handle second, nb::handle bias,
                     const nb::tuple& description) const;

  nb::tuple backward(nb::handle context, nb::handle grad) const;

 private:
  const PyTorch& torch_;
  EagerCallCache& passes_;
  nb::callable gradients_;
  nb::str origin_ = interned("origin");
  nb::str needs_ = interned("needs_input_grad");
  /// All that save_for_backward does is to set this.
  nb::str to_save_ = interned("to_save");
  nb::str saved_ = interned("saved_tensors");
};

}  // namespace faltung::python
