#include <nanobind/stl/array.h>

#include "allocator.hpp"
#include "node.hpp"

namespace faltung::python {
namespace {

template <auto Method>
nb::object with_inputs(EagerCallCache& self, nb::handle first, nb::handle second, nb::handle bias,
                       nb::handle arguments) {
  return (self.*Method)({first, second, bias}, arguments);
}

}  // namespace

void bind_torch(nb::module_& module) {
  nb::class_<PyTorch>(module, "PyTorch").def(nb::init<>()).def("allocator", allocator_of);
  nb::class_<EagerCall>(module, "EagerCall")
      .def(nb::init<const PyTorch&, int, std::string_view, const nb::str&,
                    const std::array<ShapeAndStrides, 3>&, const std::optional<ShapeAndStrides>&,
                    const Options&, nb::callable>(),
           "torch"_a, "which"_a, "dtype"_a, "device"_a, "tensors"_a, "bias"_a.none(), "options"_a,
           "engine_for"_a, nb::keep_alive<1, 2>())
      .def("problem", &EagerCall::problem);
  nb::class_<EagerCallCache>(module, "EagerCallCache")
      .def(nb::init<const PyTorch&, nb::callable, nb::callable>(), nb::keep_alive<1, 2>())
      .def("call", with_inputs<&EagerCallCache::call>, "first"_a.none(), "second"_a.none(),
           "bias"_a.none(), "arguments"_a)
      .def("compute", with_inputs<&EagerCallCache::compute>, "first"_a, "second"_a, "bias"_a.none(),
           "arguments"_a);
  nb::class_<Node>(module, "Node")
      .def(nb::init<const PyTorch&, EagerCallCache&, nb::callable>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def("forward", &Node::forward, "context"_a, "first"_a, "second"_a, "bias"_a.none(),
           "description"_a)
      .def("backward", &Node::backward);
}

}  // namespace faltung::python
