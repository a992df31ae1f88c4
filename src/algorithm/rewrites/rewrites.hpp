// Rewrites that make a problem fit a choosy algorithm, such as cuDNN. They apply in a fixed order,
// repack, then split_epilogue, then pad, and relayout only once, so that a chain of them is short.
#pragma once

#include <optional>

#include "algorithm/algorithm.hpp"
#include "algorithm/copy.hpp"

namespace faltung {

/// `version` covers the rewrites and the copies.
void add_rewrites(Registry& registry, const CopyPlanner& plan_copy, double copied_bytes_per_second,
                  const std::string& version);

/// These copy nothing, so they need nothing of the device.
std::unique_ptr<const Algorithm> make_fold();
std::unique_ptr<const Algorithm> make_split_bias();

std::unique_ptr<const Algorithm> make_split_prologue(ProloguePlanner plan_prologue,
                                                     double copied_bytes_per_second,
                                                     std::string version);

/// nchw or nhwc, if x, w and y are all packed in it and fully aligned.
std::optional<Layout> common_packed_layout(const Problem& problem);

/// Whether the padding before each axis is not negative and, used after it too, changes nothing.
bool has_even_padding(const Problem& problem);

}  // namespace faltung
