// Rewrites that make a problem fit a choosy algorithm, such as cuDNN. They apply in a fixed order,
// repack, then split_epilogue, then pad, and relayout only once, so that a chain of them is short.
#pragma once

#include <optional>

#include "algorithm/algorithm.hpp"
#include "algorithm/copy.hpp"
#include "algorithm/streaming.hpp"

namespace faltung {

/// `version` covers the rewrites and the copies.
void add_rewrites(Registry& registry, const CopyPlanner& plan_copy, double copied_bytes_per_second,
                  const std::string& version);

/// These copy nothing, so they need nothing of the device.
std::unique_ptr<const Algorithm> make_fold();
std::unique_ptr<const Algorithm> make_split_bias();

/// What the split forms of a block need of a device.
struct SplitPasses {
  std::function<StreamingPass(const StreamingOp& op)> plan;
  double bytes_per_second;
  std::string version;
};

/// Each takes one part off a block: its statistics, then its norm, then its scale and its addend,
/// and last its prologue.
void add_split_forms(Registry& registry, const SplitPasses& passes);

/// nchw or nhwc, if x, w and y are all packed in it and fully aligned.
std::optional<Layout> common_packed_layout(const Problem& problem);

/// Whether the padding before each axis is not negative and, used after it too, changes nothing.
bool has_even_padding(const Problem& problem);

}  // namespace faltung
