// A framework's streams and tensors, through DLPack's table of C functions.
#pragma once

#include <dlpack/dlpack.h>

#include "../bindings.hpp"

namespace faltung::python {

class Exchange {
 public:
  /// The class must have `__dlpack_c_exchange_api__`.
  explicit Exchange(nb::handle tensor_class);

  /// It needs no GIL.
  Stream current_stream(Device device) const;
  /// It lasts while the tensor is unchanged.
  DLTensor describe(nb::handle tensor) const;

 private:
  struct Table;

  const Table* table_;
};

}  // namespace faltung::python
