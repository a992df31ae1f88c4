// Whether strided views share memory. Views that interleave without touching, such as two channel
// slices of one buffer, do not. A search that grows too long answers yes, to be safe.
#pragma once

#include "faltung/tensor.hpp"

namespace faltung {

bool overlaps_itself(const TensorDesc& desc);

/// Each address is aligned to its element type.
bool overlap(const void* a, const TensorDesc& a_desc, const void* b, const TensorDesc& b_desc);

}  // namespace faltung
