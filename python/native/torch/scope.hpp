// Tells which convolutions the user has given to Faltung. For one model's, it looks at the Python
// stack, so that the model keeps its classes and gets no hooks. Every function needs the GIL.
#pragma once

#include <unordered_map>

#include "../bindings.hpp"
#include "libtorch.hpp"

namespace faltung::python {

class Scope {
 public:
  /// Frames of `function_code` are ours. Otherwise the innermost frame of `module_code` decides, by
  /// whether its `self` has the attribute `mark`. One of `graph_class` without it does not count.
  /// Under a frame from `compiler_file`, `serves_compiled(that module or None)` has the last word.
  Scope(nb::handle function_code, nb::handle module_code, nb::str mark, nb::handle graph_class,
        nb::str compiler_file, nb::callable serves_compiled);

  bool covers_forward(const libtorch::TensorInfo& x, const libtorch::TensorInfo& w);
  /// A backward pass has no stack, so it follows the forward pass that it belongs to.
  bool covers_backward(const libtorch::TensorInfo& x, const libtorch::TensorInfo& w) const;

 private:
  bool is_in_function() const;
  bool covers_caller() const;
  bool is_marked(nb::handle module) const;

  nb::object function_code_;
  nb::object module_code_;
  nb::str mark_;
  nb::object graph_class_;
  nb::str compiler_file_;
  nb::callable serves_compiled_;
  nb::str locals_{"f_locals"};
  nb::str self_{"self"};
  /// Whether the last forward pass was covered: by its shapes, and by those and its filter's
  /// address.
  std::unordered_map<std::uint64_t, bool> forwards_;
};

}  // namespace faltung::python
