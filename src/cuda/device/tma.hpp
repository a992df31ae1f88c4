// What TMA knows of a tensor. Only the driver can fill it in.
#pragma once

namespace faltung::cuda {

struct alignas(64) TensorMap {
  unsigned long opaque[16];
};

/// A copy brings rows of this many bytes, and swizzles each row's chunks by the row's number.
inline constexpr int mapped_row_bytes = 128;

}  // namespace faltung::cuda
