// A framework's streams and memory, through DLPack's table of C functions.
#pragma once

#include <dlpack/dlpack.h>

#include <memory>

#include "../bindings.hpp"

namespace faltung::python {

class Exchange {
 public:
  /// The class must have `__dlpack_c_exchange_api__`.
  explicit Exchange(nb::handle tensor_class);

  /// These two need no GIL.
  Stream current_stream(Device device) const;
  /// Memory for the device's current stream. Null when there is no room.
  std::shared_ptr<void> allocate(std::size_t bytes, Device device) const;
  /// It lasts while the tensor is unchanged.
  DLTensor describe(nb::handle tensor) const;

 private:
  struct Owned;
  struct Table;

  const Table* table_;
};

}  // namespace faltung::python
