// A call on a CPU that has run before, to run again on other arrays of the same layouts.
#include <nanobind/stl/array.h>

#include <array>

#include "bindings.hpp"

namespace faltung::python {
namespace {

struct KnownCall {
  /// The addresses are those of x, w, dy, the bias and a new result, or 0.
  void run(const std::array<std::uintptr_t, 5>& addresses) {
    const auto [x, w, dy, bias, out] = std::bit_cast<std::array<void*, 5>>(addresses);
    prepare_to_fill({out, problem.output(), Device::cpu()});
    engine.plan_for_call(problem, Device::cpu(), {}).run({x, w, dy, bias, out});
  }

  Engine engine;
  Problem problem;
};

std::uintptr_t address_of(nb::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
  const auto address = std::bit_cast<std::uintptr_t>(view.buf);
  PyBuffer_Release(&view);
  return address;
}

}  // namespace

void bind_known_calls(nb::module_& module) {
  nb::class_<KnownCall>(module, "KnownCall")
      .def("__init__", [](KnownCall* self, const Engine& engine,
                          const Call& call) { new (self) KnownCall{engine, call.problem()}; })
      .def("run", &KnownCall::run, WithoutGil());
  module.def("address_of", address_of);
}

}  // namespace faltung::python
