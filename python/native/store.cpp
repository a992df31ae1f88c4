// The store's settings and upkeep. Paths cross as bytes, since they need not be UTF-8.
#include <array>

#include "bindings.hpp"

namespace faltung::python {
namespace {

std::string string_from(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

StoreSettings make_store_settings(const std::optional<nb::bytes>& location, bool is_one_folder,
                                  std::optional<std::uint64_t> max_bytes) {
  StoreSettings settings;
  if (location && is_one_folder) settings.folder = string_from(*location);
  if (location && !is_one_folder) settings = StoreSettings::parse(string_from(*location));
  settings.max_bytes = max_bytes.value_or(settings.max_bytes);
  return settings;
}

nb::list list_records(const Store& store) {
  constexpr std::array kinds{"ranking", "kernel", "unreadable"};
  const auto decoded = [](const std::string& text) {
    return nb::steal(PyUnicode_DecodeFSDefaultAndSize(text.data(), std::ssize(text)));
  };
  nb::list records;
  for (const StoredRecord& stored : without_gil([&] { return store.list(); })) {
    nb::dict record;
    record["kind"] = kinds[static_cast<std::size_t>(stored.kind)];
    record["path"] = decoded(stored.path);
    record["bytes"] = stored.bytes;
    record["made_for"] = decoded(stored.made_for);
    record["subject"] = decoded(stored.subject);
    record["pick"] = decoded(stored.pick);
    records.append(record);
  }
  return records;
}

template <auto Transfer>
std::pair<std::size_t, std::size_t> transfer(Store& store, const nb::bytes& file) {
  const std::string path = string_from(file);
  const Store::Transfer done = without_gil([&] { return (store.*Transfer)(path); });
  return {done.records, done.skipped};
}

}  // namespace

void bind_store(nb::module_& module) {
  const nb::class_<StoreSettings> settings(module, "StoreSettings");
  module.def("make_store_settings", make_store_settings, "location"_a.none(), "is_one_folder"_a,
             "max_bytes"_a.none());
  nb::class_<Store>(module, "Store")
      .def(nb::init<const StoreSettings&>())
      .def("records", list_records)
      .def("export_to", transfer<&Store::export_to>)
      .def("import_from", transfer<&Store::import_from>)
      .def("prune", &Store::prune, "max_days"_a.none(), WithoutGil())
      .def("clear", &Store::clear, WithoutGil());
}

}  // namespace faltung::python
