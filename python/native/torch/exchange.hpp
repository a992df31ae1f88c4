// Reads a framework's tensors through DLPack's table of C functions, which makes no Python object.
#pragma once

#include <dlpack/dlpack.h>

#include <memory>

#include "../bindings.hpp"

namespace faltung::python {

inline void* address_of(const DLTensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

class Exchange {
 public:
  /// The class must have `__dlpack_c_exchange_api__`.
  explicit Exchange(nb::handle tensor_class);

  /// Absent for a tensor that DLPack cannot describe. Its pointers last while the tensor is
  /// unchanged.
  std::optional<DLTensor> read(nb::handle tensor) const;

  /// These two need no GIL.
  Stream current_stream(Device device) const;
  /// Memory for the device's current stream. Null when there is no room.
  std::shared_ptr<void> allocate(std::size_t bytes, Device device) const;

 private:
  struct Owned;
  struct Table;

  const Table* table_;
};

}  // namespace faltung::python
