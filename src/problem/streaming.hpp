// The checks of streaming operations, and their tables of operands.
#pragma once

#include <string_view>
#include <vector>

#include "faltung/streaming.hpp"

namespace faltung {

struct StreamingOperand {
  std::string_view name;
  TensorDesc desc;
  bool is_written = false;
};

/// Whether every pass can count the pixels and the channels of such an image.
bool is_streamable(const Dims& image);

/// In the order of a run's addresses. Throws InvalidArgument for an operation that is not valid.
std::vector<StreamingOperand> checked_operands_of(const StreamingOp& op);

/// The elements from each pixel to the next, or 0 unless it is nhwc with one such distance.
std::int64_t pixel_pitch_of(const TensorDesc& image);

}  // namespace faltung
