#include "cuda/tiling/block.hpp"

#include <algorithm>
#include <bit>

#include "algorithm/streaming.hpp"
#include "cuda/tiling/correlation.hpp"
#include "problem/block.hpp"
#include "problem/layout.hpp"

namespace faltung::cuda {
namespace {

bool has_adjoining_channels(const TensorDesc& desc) { return effective_stride(desc, 1) == 1; }

void add_tiled_prologue(const Problem& problem, TiledBlock& block) {
  const Prologue& prologue = problem.options().prologue;
  const Gathering gathering = gathering_of(problem);
  const TensorDesc& image = *find_operand(problem, image_of(problem.pass()));
  const auto scale = desc_of(problem, Operand::input_scale);
  const auto shift = desc_of(problem, Operand::input_shift);
  block.prologue_kind = prologue_kind_of(prologue.activation, gathering);
  block.prologue = {float(prologue.slope), int(gathering.first_size), nullptr,
                    gathering.second,      coefficients_of(scale),    coefficients_of(shift)};
  if (!keeps_zero(prologue.activation)) block.refusal = "it fuses only a prologue that keeps a 0";
  if (const TensorDesc* x2 = find_operand(problem, Operand::x2)) {
    block.most_in_run = std::min(run_along(image, 1), run_along(*x2, 1));
    if (!has_adjoining_channels(image) || !has_adjoining_channels(*x2))
      block.refusal = "it joins only images with channels last";
  }
  for (const auto& desc : {scale, shift}) {
    if (!desc) continue;
    const int bytes = int(size_of(desc->dtype));
    const int last = desc->shape.size() - 1;
    // Runs of floats may be longer than one access.
    if (const int run = run_along(*desc, last); run * bytes < TensorDesc::full_alignment)
      block.most_in_run = std::min(block.most_in_run, run);
    block.prologue_kind.is_per_sample |= last;
    const int other_bytes = std::exchange(block.prologue_kind.coefficient_bytes, bytes);
    if (!has_adjoining_channels(image) || desc->strides[last] != 1 ||
        (other_bytes != 0 && other_bytes != bytes)) {
      block.refusal = "its input scale and shift are packed and of one type, with channels last";
    }
  }
}

void add_saved(const Problem& problem, TiledBlock& block) {
  const auto floats = [&](Operand operand) { return channel_floats_of(desc_of(problem, operand)); };
  block.arguments.saved = {0, 0, floats(Operand::saved_mean), floats(Operand::saved_scale),
                           floats(Operand::saved_shift)};
  for (const auto& [operand, role, desc] : problem.operands()) {
    if (operand < Operand::mean) continue;
    block.is_per_sample |= desc.shape.size() == 2;
    if (role == Role::side_output) continue;
    block.most_out_run = std::min(
        block.most_out_run, is_like_output(operand) ? run_along(desc, 1) : run_of_floats(desc));
  }
}

void add_tiled_epilogue(const Problem& problem, TiledBlock& block) {
  const Options& options = problem.options();
  const BlockParts parts = block_parts(problem);
  const auto coefficients = [&](Operand operand) {
    return coefficients_of(desc_of(problem, operand));
  };
  const bool activates_last = parts.addend || parts.norm || parts.activation_gradient;
  block.epilogue_kind = {
      options.beta != 0 ? 1 : 0,
      activates_last ? 0 : int(options.activation),
      parts.scale ? 1 : 0,
      parts.wide_bias ? 1 : 0,
      parts.addend ? 1 : 0,
      int(options.norm.kind),
      activates_last ? int(options.activation) : 0,
      parts.statistics || has(problem, Operand::sum) ? 1 : 0,
      int(parts.activation_gradient) + int(has(problem, Operand::preactivation))};
  block.arguments.scale = coefficients(Operand::scale);
  block.arguments.gamma = float(options.gamma);
  block.arguments.norm = {float(options.norm.epsilon), float(options.norm.factor),
                          coefficients(Operand::norm_scale), coefficients(Operand::norm_shift)};
  block.summary_groups = groups_of_summaries(problem);
  const TensorDesc* addend = find_operand(problem, Operand::addend);
  if (addend != nullptr) {
    block.arguments.addend_strides = strides_of(*addend);
    block.most_out_run = run_along(*addend, 1);
  }
  add_saved(problem, block);
  if (block.epilogue_kind.finishes_tiles() && !has_adjoining_channels(problem.output()))
    block.refusal = "it fuses an addend, a norm, a gradient and sums only with channels last";
  if (parts.norm && options.groups > 1) block.refusal = "it fuses a norm only into one group";
}

}  // namespace

TiledBlock tiled_block_of(const Problem& problem) {
  TiledBlock block;
  add_tiled_prologue(problem, block);
  if (problem.pass() <= Pass::backward_data) add_tiled_epilogue(problem, block);
  return block;
}

void set_addresses(PrologueArguments& prologue, const Tensors& tensors) {
  prologue.second = tensors.x2;
  prologue.scale.data = tensors.input_scale;
  prologue.shift.data = tensors.input_shift;
}

void set_addresses(SavedArguments& saved, const Tensors& tensors, DType dtype) {
  saved.offset = offset_from_output(tensors, tensors.saved, dtype);
  saved.preactivation_offset = offset_from_output(tensors, tensors.preactivation, dtype);
  saved.mean.data = static_cast<const float*>(tensors.saved_mean);
  saved.scale.data = static_cast<const float*>(tensors.saved_scale);
  saved.shift.data = static_cast<const float*>(tensors.saved_shift);
}

Index offset_from_output(const Tensors& tensors, const void* other, DType dtype) {
  return (std::bit_cast<Index>(other) - std::bit_cast<Index>(tensors.out)) / Index(size_of(dtype));
}

ChannelFloats channel_floats_of(const std::optional<TensorDesc>& desc) {
  return {nullptr, desc && desc->shape.size() == 2 ? int(desc->shape[1]) : 0};
}

int run_of_floats(const TensorDesc& desc) {
  const int run = run_along(desc, desc.shape.size() - 1);
  // A run may be longer than one access.
  return run * int(sizeof(float)) < TensorDesc::full_alignment ? run : 16;
}

PrologueKind prologue_kind_of(Activation activation, const Gathering& gathering) {
  const auto [depth, height, width] = gathering.upsample;
  return {
      int(activation), int(gathering.padding_mode), {depth, height, width}, gathering.join_axis};
}

int run_along(const TensorDesc& desc, int axis) {
  if (desc.strides[axis] != 1) return 1;
  int run = std::min(desc.alignment, TensorDesc::full_alignment) / int(size_of(desc.dtype));
  for (int other = 0; other < desc.shape.size(); ++other)
    run = run_dividing(other == axis ? desc.shape[axis] : effective_stride(desc, other), run);
  return run;
}

}  // namespace faltung::cuda
