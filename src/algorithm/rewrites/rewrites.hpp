// Rewrites that make a problem fit a choosy algorithm, such as cuDNN. They apply in a fixed order,
// repack, then split_epilogue, then pad, so that a problem has at most three tidier ones below it.
#pragma once

#include <optional>

#include "algorithm/algorithm.hpp"
#include "algorithm/copy.hpp"

namespace faltung {

void add_rewrites(Registry& registry, const CopyPlanner& plan_copy);

/// nchw or nhwc, if x, w and y are all packed in it and fully aligned.
std::optional<Layout> common_packed_layout(const Problem& problem);

/// The padding after each axis, made equal to the padding before wherever that changes nothing.
Dims evened_padding_after(const Problem& problem);

}  // namespace faltung
