// Whether strided views share memory. Views that interleave without touching, such as two channel
// slices of one buffer, do not. A search that grows too long answers yes, to be safe.
#pragma once

#include "faltung/tensor.hpp"

namespace faltung {

bool overlaps_itself(const TensorDesc& desc);

/// Both tensors have one element type, and addresses aligned to it.
bool overlap(const void* a, const TensorDesc& a_desc, const void* b, const TensorDesc& b_desc);

}  // namespace faltung
