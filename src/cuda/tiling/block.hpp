// The parts of a block, as the tiled kernels take them.
#pragma once

#include <string>

#include "cuda/device/arguments.hpp"
#include "cuda/device/window.hpp"
#include "problem/operands.hpp"

namespace faltung::cuda {

/// What a kernel can take if it moves whole pixels through shared tiles.
inline constexpr BlockParts staged_parts{.input_activation = true,
                                         .padding_mode = true,
                                         .gather = true,
                                         .input_affine = true,
                                         .scale = true,
                                         .addend = true,
                                         .norm = true,
                                         .statistics = true,
                                         .activation_gradient = true,
                                         .wide_bias = true};

/// Its arguments have no addresses.
struct TiledBlock {
  PrologueKind prologue_kind;
  PrologueArguments prologue;
  /// For a sweep.
  EpilogueKind epilogue_kind;
  BlockArguments arguments;
  /// Of the statistics or the sums, as in ImageStatistics.
  Index summary_groups = 0;
  /// Whether the epilogue tells the samples apart.
  bool is_per_sample = false;
  /// The longest runs of channels that its other tensors allow, beside the image and the output.
  int most_in_run = 16;
  int most_out_run = 16;
  /// Why no shared tile can do it, if that is so.
  std::string refusal = {};
};

TiledBlock tiled_block_of(const Problem& problem);

/// Gives those of a TiledBlock the addresses of a run.
void set_addresses(PrologueArguments& prologue, const Tensors& tensors);
void set_addresses(SavedArguments& saved, const Tensors& tensors, DType dtype);

/// The elements from each output to the same one of a tensor that lies like it.
Index offset_from_output(const Tensors& tensors, const void* other, DType dtype);

/// Without its address.
ChannelFloats channel_floats_of(const std::optional<TensorDesc>& desc);

/// The most channels whose floats a thread can load together.
int run_of_floats(const TensorDesc& desc);

/// Without the coefficients' size.
PrologueKind prologue_kind_of(Activation activation, const Gathering& gathering);

/// The elements that one aligned access can move along an axis.
int run_along(const TensorDesc& desc, int axis);

}  // namespace faltung::cuda
