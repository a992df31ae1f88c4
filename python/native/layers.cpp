// Layer files, for the comparison with PyTorch.
#include "bindings.hpp"

namespace faltung::python {
namespace {

nb::list read_layers(std::string_view contents, std::string_view device,
                     std::optional<std::int64_t> batch) {
  nb::list records;
  for (const auto& [name, family, problem] :
       parse_layers(contents, {.batch = batch, .device = Device::parse(device)})) {
    const Options& options = problem.options();
    nb::dict record;
    record["name"] = name.empty() ? to_string(problem) : name;
    record["family"] = family;
    record["direction"] = to_string(problem.pass());
    record["x"] = integers_from(problem.x().shape);
    record["w"] = integers_from(problem.w().shape);
    record["y"] = integers_from(problem.y().shape);
    record["stride"] = integers_from(options.stride);
    record["before"] = integers_from(options.padding.before);
    record["after"] = integers_from(options.padding.after);
    record["dilation"] = integers_from(options.dilation);
    record["groups"] = options.groups;
    record["flops"] = problem.flops();
    records.append(record);
  }
  return records;
}

}  // namespace

void bind_layers(nb::module_& module) {
  module.def("read_layers", read_layers, "contents"_a, "device"_a, "batch"_a.none());
}

}  // namespace faltung::python
