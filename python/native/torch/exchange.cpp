#include "exchange.hpp"

#include <fmt/core.h>

namespace faltung::python {

// The layout of major version 1. Distributions' DLPack headers are older than that.
struct Exchange::Table {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const Table* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*describe)(void* object, DLTensor* description);
  int (*current_stream)(DLDeviceType type, std::int32_t index, void** stream);
};

Exchange::Exchange(nb::handle tensor_class)
    : table_(static_cast<const Table*>(
          nb::cast<nb::capsule>(tensor_class.attr("__dlpack_c_exchange_api__"))
              .data("dlpack_exchange_api"))) {
  while (table_->major_version > 1 && table_->older != nullptr) table_ = table_->older;
  if (table_->major_version != 1) {
    throw Error(fmt::format("{} has DLPack {}.{}, expected version 1",
                            nb::type_name(tensor_class).c_str(), table_->major_version,
                            table_->minor_version));
  }
}

Stream Exchange::current_stream(Device device) const {
  Stream stream;
  if (device != Device::cpu() &&
      table_->current_stream(kDLCUDA, device.index, &stream.handle) != 0) {
    throw nb::python_error();
  }
  return stream;
}

DLTensor Exchange::describe(nb::handle tensor) const {
  DLTensor description{};
  if (table_->describe(tensor.ptr(), &description) != 0) throw nb::python_error();
  return description;
}

}  // namespace faltung::python
