#include "exchange.hpp"

#include <fmt/core.h>

namespace faltung::python {

// The layouts of major version 1. Distributions' DLPack headers are older than that.
struct Exchange::Owned {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* owner;
  void (*release)(Owned* self);
  std::uint64_t flags;
  DLTensor tensor;
};

struct Exchange::Table {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const Table* older;
  int (*allocate)(DLTensor* prototype, Owned** made, void* context,
                  void (*report)(void* context, const char* kind, const char* message));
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

std::shared_ptr<void> Exchange::allocate(std::size_t bytes, Device device) const {
  auto length = static_cast<std::int64_t>(bytes);
  DLTensor prototype{};
  prototype.device = {device == Device::cpu() ? kDLCPU : kDLCUDA, device.index};
  prototype.ndim = 1;
  prototype.dtype = {kDLUInt, 8, 1};
  prototype.shape = &length;
  Owned* made = nullptr;
  if (table_->allocate(&prototype, &made, nullptr, [](void*, const char*, const char*) {}) != 0)
    return nullptr;
  return {static_cast<std::byte*>(made->tensor.data) + made->tensor.byte_offset,
          [made](void* /*data*/) { made->release(made); }};
}

}  // namespace faltung::python
