// An engine's settings and what it can tell. Records cross as dictionaries of their fields.
#include <nanobind/stl/array.h>

#include "callbacks.hpp"

namespace faltung::python {
namespace {

Selection make_selection(std::optional<std::string_view> mode,
                         std::optional<std::string_view> retune,
                         std::optional<double> tuning_seconds,
                         const std::array<std::string, 4>& pins, std::optional<bool> strict,
                         std::optional<std::size_t> workspace_per_call) {
  Selection selection{.tuning_seconds = tuning_seconds,
                      .pins = {pins[0], pins[1], pins[2], pins[3]},
                      .strict = strict,
                      .workspace_per_call = workspace_per_call};
  if (mode)
    selection.mode =
        enum_named<Select>("select", *mode, {"heuristic", "tune", "exhaustive", "deferred"});
  if (retune)
    selection.retune = enum_named<Retune>("retune", *retune, {"never", "when_far", "always"});
  return selection;
}

Engine make_engine(const Selection& selection, std::optional<std::string_view> workspace_limit,
                   const StoreSettings& store, std::int64_t warmup_calls, std::size_t max_plans,
                   bool time_runs, nb::handle log, const Allocator* allocator) {
  Settings settings{.selection = selection,
                    .store = store,
                    .warmup_calls = warmup_calls,
                    .max_plans = max_plans,
                    .time_runs = time_runs};
  if (workspace_limit) settings.workspace_limit = WorkspaceLimit::parse(*workspace_limit);
  if (allocator != nullptr) settings.allocator = *allocator;
  set_callbacks(settings, log);
  return Engine(settings);
}

nb::list find_candidates(Engine& engine, std::string_view problem, std::string_view device) {
  nb::list records;
  const auto find = [&] { return engine.find(Problem::parse(problem), Device::parse(device)); };
  for (const Candidate& candidate : without_gil(find)) {
    nb::dict record;
    record["name"] = to_string(candidate);
    record["algorithm"] = candidate.algorithm;
    record["seconds"] = candidate.seconds;
    record["workspace_bytes"] = candidate.workspace_bytes;
    record["reason"] = candidate.reason;
    record["deterministic"] = candidate.deterministic;
    record["half_accumulation"] = candidate.half_accumulation;
    record["estimated"] = candidate.estimated;
    records.append(record);
  }
  return records;
}

void compile_kernels(Engine& engine, const std::vector<std::string>& texts,
                     std::string_view device) {
  std::vector<Problem> problems;
  problems.reserve(texts.size());
  for (const std::string& text : texts) problems.push_back(Problem::parse(text));
  engine.compile(problems, Device::parse(device));
}

std::pair<bool, std::string> supports(Engine& engine, std::string_view problem,
                                      std::string_view device, std::string_view algorithm) {
  const Support support =
      engine.supports(Problem::parse(problem), Device::parse(device), algorithm);
  return {support.supported, support.reason};
}

nb::dict statistics_of(const Engine& engine) {
  const Statistics totals = without_gil([&] { return engine.statistics(); });
  nb::dict record;
  record["cache_hits"] = totals.cache_hits;
  record["selections"] = totals.selections;
  record["store_hits"] = totals.store_hits;
  record["near_reuses"] = totals.near_reuses;
  record["tunings"] = totals.tunings;
  record["candidates_timed"] = totals.candidates_timed;
  record["compilations"] = totals.compilations;
  record["fallbacks"] = totals.fallbacks;
  record["barred"] = totals.barred;
  record["unchecked"] = totals.unchecked;
  record["selecting_seconds"] = totals.selecting_seconds;
  record["computing_seconds"] = totals.computing_seconds;
  record["workspace_bytes"] = totals.workspace_bytes;
  record["peak_workspace_bytes"] = totals.peak_workspace_bytes;
  record["pending"] = totals.pending;
  return record;
}

void wait_for_tuning(Engine& engine, const nb::callable& progress) {
  without_gil([&] {
    engine.wait([&](std::size_t done, std::size_t total) {
      const nb::gil_scoped_acquire acquire;
      progress(done, total);
    });
  });
}

std::vector<std::pair<std::string, std::string>> devices_of(Engine& engine) {
  std::vector<std::pair<std::string, std::string>> models;
  for (const DeviceInfo& info : engine.devices())
    models.emplace_back(to_string(info.device), info.name);
  return models;
}

}  // namespace

nb::class_<Engine> bind_engine(nb::module_& module) {
  const nb::class_<Selection> selection(module, "Selection");
  const nb::class_<Allocator> allocator(module, "Allocator");
  module.def("make_selection", make_selection, "select"_a.none(), "retune"_a.none(),
             "tuning_seconds"_a.none(), "pins"_a, "strict"_a.none(), "workspace_per_call"_a.none());
  module.def("make_engine", make_engine, "selection"_a, "workspace_limit"_a.none(), "store"_a,
             "warmup_calls"_a, "max_plans"_a, "time_runs"_a, "log"_a.none(), "allocator"_a.none());
  return nb::class_<Engine>(module, "Engine")
      .def("with_selection", &Engine::with)
      .def("find", find_candidates)
      .def("compile", compile_kernels, WithoutGil())
      .def(
          "defers",
          [](Engine& engine, std::string_view problem, std::string_view device) {
            return engine.defers(Problem::parse(problem), Device::parse(device));
          },
          WithoutGil())
      .def(
          "plan_ahead",
          [](Engine& engine, std::string_view problem, std::string_view device) {
            engine.plan_for_call(Problem::parse(problem), Device::parse(device), {});
          },
          WithoutGil())
      .def("supports", supports, WithoutGil())
      .def("wait", wait_for_tuning)
      .def("statistics", statistics_of)
      .def("devices", devices_of, WithoutGil())
      .def("reset", &Engine::reset, WithoutGil());
}

}  // namespace faltung::python
