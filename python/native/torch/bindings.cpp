#include <nanobind/stl/shared_ptr.h>

#include "allocator.hpp"
#include "host_kernel.hpp"
#include "kernels.hpp"

namespace faltung::python {
namespace {

void bind_tally(nb::module_& module) {
  nb::class_<Tally>(module, "Tally")
      .def(nb::init<>())
      .def_ro("calls", &Tally::calls)
      .def_ro("delegated", &Tally::delegated)
      .def_rw("refusal", &Tally::refusal)
      .def_ro("timed_calls", &Tally::timed_calls)
      .def_ro("own_seconds", &Tally::own_seconds)
      .def_ro("host_seconds", &Tally::host_seconds)
      .def_ro("saved_seconds", &Tally::saved_seconds)
      .def_prop_ro(
          "pick",
          [](const Tally& self) { return self.plan ? to_string(self.plan->candidate()) : ""; })
      .def_prop_ro("rivals_reason", [](const Tally& self) {
        return self.plan ? self.plan->rival().value_or(Candidate()).reason : "";
      });
}

void make_pass(EagerPass* self, const Engine& engine, std::string_view text,
               const std::vector<std::size_t>& places, std::shared_ptr<Tally> tally) {
  const Problem problem = Problem::parse(text);
  if (places.size() != problem.operands().size())
    throw InvalidArgument(
        fmt::format("got {} places, expected one for each operand of {}", places.size(), text));
  new (self) EagerPass{engine, problem, places, std::move(tally)};
}

void make_call(EagerCall* self, std::string_view device, nb::object dtype,
               std::vector<EagerPass> passes, nb::tuple layouts, bool is_strict) {
  new (self) EagerCall{Device::parse(device), std::move(dtype), std::move(passes),
                       std::move(layouts),    is_strict,        {}};
}

EagerCall declined_call(std::shared_ptr<Tally> tally) {
  EagerCall call;
  call.declined = std::move(tally);
  return call;
}

}  // namespace

void bind_torch(nb::module_& module) {
  bind_tally(module);
  module.def("with_host", with_host);
  nb::class_<PyTorch>(module, "PyTorch")
      .def(nb::init<nb::handle>())
      .def("allocator", [](const PyTorch& self) { return allocator_of(self.exchange()); });
  nb::class_<Scope>(module, "Scope")
      .def(nb::init<nb::handle, nb::handle, nb::str, nb::handle, nb::str, nb::callable>())
      .def_rw("is_everywhere", &Scope::is_everywhere);
  nb::class_<EagerPass>(module, "EagerPass")
      .def("__init__", make_pass)
      .def_prop_ro("problem", [](const EagerPass& self) { return to_string(self.problem); });
  nb::class_<EagerCall>(module, "EagerCall")
      .def("__init__", make_call)
      .def_static("declined", declined_call);
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<const PyTorch&, Scope&, nb::callable, nb::callable>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def("forward", &Kernels::forward)
      .def("backward", &Kernels::backward)
      .def("forget", &Kernels::forget);
}

}  // namespace faltung::python
