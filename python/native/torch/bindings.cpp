#include <fmt/core.h>
#include <nanobind/stl/shared_ptr.h>

#include "allocator.hpp"
#include "chain.hpp"
#include "host_kernel.hpp"
#include "kernels.hpp"

namespace faltung::python {
namespace {

void bind_tally(nb::module_& module) {
  using Totals = Tally::Totals;
  nb::class_<Totals>(module, "Totals")
      .def_ro("calls", &Totals::calls)
      .def_ro("delegated", &Totals::delegated)
      .def_ro("refusal", &Totals::refusal)
      .def_ro("timed_calls", &Totals::timed_calls)
      .def_ro("own_seconds", &Totals::own_seconds)
      .def_ro("host_seconds", &Totals::host_seconds)
      .def_ro("saved_seconds", &Totals::saved_seconds)
      .def_prop_ro(
          "pick",
          [](const Totals& self) { return self.plan ? to_string(self.plan->candidate()) : ""; })
      .def_prop_ro("is_pending",
                   [](const Totals& self) { return self.plan && self.plan->is_pending(); })
      .def_prop_ro("rivals_reason", [](const Totals& self) {
        return self.plan ? self.plan->rival().value_or(Candidate()).reason : "";
      });
  nb::class_<Tally>(module, "Tally")
      .def(nb::init<>())
      .def("totals", &Tally::totals)
      .def("set_refusal", &Tally::set_refusal);
}

void make_pass(EagerPass* self, const Engine& engine, std::string_view text,
               const std::vector<std::size_t>& places, std::shared_ptr<Tally> tally) {
  const Problem problem = Problem::parse(text);
  if (places.size() != problem.operands().size())
    throw InvalidArgument(
        fmt::format("got {} places, expected one for each operand of {}", places.size(), text));
  new (self) EagerPass{engine, problem, places, std::move(tally)};
}

void make_call(EagerCall* self, std::string_view device, std::vector<EagerPass> passes,
               bool is_strict) {
  new (self) EagerCall(Device::parse(device), std::move(passes), is_strict);
}

}  // namespace

void bind_torch(nb::module_& module) {
  bind_tally(module);
  bind_chains(module);
  module.def("with_host", with_host);
  nb::class_<Exchange>(module, "Exchange")
      .def(nb::init<nb::handle>())
      .def("allocator", allocator_of);
  nb::class_<Scope>(module, "Scope")
      .def(nb::init<nb::handle, nb::handle, nb::str, nb::handle, nb::str, nb::callable>());
  nb::class_<EagerPass>(module, "EagerPass")
      .def("__init__", make_pass)
      .def_prop_ro("problem", [](const EagerPass& self) { return to_string(self.problem); });
  nb::class_<EagerCall>(module, "EagerCall")
      .def("__init__", make_call)
      .def(nb::init<std::shared_ptr<Tally>>())
      .def("serve_other_sizes", [](EagerCall& self, bool has_channels_last) {
        self.serve_other_sizes(has_channels_last ? Layout::nhwc : Layout::nchw);
      });
  nb::class_<Kernels>(module, "Kernels")
      .def_static("start", &Kernels::start, nb::rv_policy::reference)
      .def_prop_rw(
          "is_everywhere", [](const Kernels& self) { return self.is_everywhere.load(); },
          [](Kernels& self, bool value) { self.is_everywhere = value; })
      .def("set_installed", &Kernels::set_installed)
      .def("note_picks", &Kernels::note_picks)
      .def("forget", &Kernels::forget);
}

}  // namespace faltung::python
