// NumPy's .npy files, for the four element types. bf16 is the two-byte void type, which is how
// NumPy saves the bfloat16 of ml_dtypes.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>

#include "faltung/tensor.hpp"

namespace faltung::cli {

/// In C order and little-endian, whatever the file had.
struct Array {
  DType dtype = DType::f32;
  Dims shape;
  std::string bytes;
};

/// These throw InvalidArgument. They read no further than the header calls for.
Array read_npy(std::FILE* file);
Array read_npy(const std::string& path);

/// Replaces a regular file in one step, so that a failure leaves it as it was.
void write_npy(const std::string& path, DType dtype, const Dims& shape, std::string_view bytes);

}  // namespace faltung::cli
