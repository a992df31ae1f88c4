#include "scope.hpp"

#include <frameobject.h>

namespace faltung::python {
namespace {

constexpr std::size_t most_forwards = 1U << 16U;

std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  return (std::rotl(hash, 23) + value) * 0x9e3779b97f4a7c15U;
}

// With the filter's address, and without. The second serves where a filter has been offloaded,
// gathered or cast again in between.
std::array<std::uint64_t, 2> hashes_of(const libtorch::TensorInfo& x,
                                       const libtorch::TensorInfo& w) {
  std::uint64_t hash = 0;
  for (const auto* tensor : {&x, &w}) {
    for (const std::int64_t size : tensor->shape) hash = mix(hash, size);
  }
  return {mix(hash, std::bit_cast<std::uintptr_t>(w.address)), hash};
}

template <class Object>
nb::object own(Object* object) {
  return nb::steal(reinterpret_cast<PyObject*>(object));
}

nb::object innermost_frame() { return nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())); }

nb::object caller_of(nb::handle frame) {
  return own(PyFrame_GetBack(reinterpret_cast<PyFrameObject*>(frame.ptr())));
}

nb::object code_of(nb::handle frame) {
  return own(PyFrame_GetCode(reinterpret_cast<PyFrameObject*>(frame.ptr())));
}

}  // namespace

Scope::Scope(nb::handle function_code, nb::handle module_code, nb::str mark, nb::handle graph_class,
             nb::str compiler_file, nb::callable serves_compiled)
    : function_code_(nb::borrow(function_code)),
      module_code_(nb::borrow(module_code)),
      mark_(std::move(mark)),
      graph_class_(nb::borrow(graph_class)),
      compiler_file_(std::move(compiler_file)),
      serves_compiled_(std::move(serves_compiled)) {}

bool Scope::covers_forward(const libtorch::TensorInfo& x, const libtorch::TensorInfo& w) {
  const bool is_covered = covers_caller();
  if (forwards_.size() >= most_forwards) forwards_.clear();
  for (const std::uint64_t hash : hashes_of(x, w)) forwards_[hash] = is_covered;
  return is_covered;
}

bool Scope::covers_backward(const libtorch::TensorInfo& x, const libtorch::TensorInfo& w) const {
  const auto [with_address, of_shapes] = hashes_of(x, w);
  // The address may have been another filter's, so it does not outweigh one of our functions.
  if (const auto found = forwards_.find(with_address); found != forwards_.end())
    return found->second || is_in_function();
  const auto found = forwards_.find(of_shapes);
  return (found != forwards_.end() && found->second) || covers_caller();
}

bool Scope::is_in_function() const {
  for (nb::object frame = innermost_frame(); frame; frame = caller_of(frame)) {
    if (code_of(frame).is(function_code_)) return true;
  }
  return false;
}

bool Scope::covers_caller() const {
  bool is_compiled = false;
  nb::object innermost = nb::none();
  for (nb::object frame = innermost_frame(); frame; frame = caller_of(frame)) {
    const nb::object code = code_of(frame);
    if (code.is(function_code_)) return true;
    if (code.is(module_code_) && innermost.is_none()) {
      const nb::object module = frame.attr(locals_)[self_];
      if (is_marked(module)) return true;
      if (!nb::isinstance(module, graph_class_)) innermost = module;
    }
    const nb::handle file = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
    is_compiled = is_compiled || compiler_file_.equal(file);
  }
  return is_compiled && serves_compiled_(innermost).is(Py_True);
}

// Not by getattr, which takes a module over a microsecond to fail.
bool Scope::is_marked(nb::handle module) const {
  const auto attributes = nb::steal<nb::dict>(PyObject_GenericGetDict(module.ptr(), nullptr));
  if (!attributes.is_valid()) throw nb::python_error();
  return attributes.contains(mark_);
}

}  // namespace faltung::python
