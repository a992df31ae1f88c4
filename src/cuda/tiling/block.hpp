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
                                         .statistics = true};

/// Its arguments have no addresses.
struct TiledBlock {
  PrologueKind prologue_kind;
  PrologueArguments prologue;
  /// For a sweep.
  EpilogueKind epilogue_kind;
  BlockArguments arguments;
  /// As in ImageStatistics.
  Index statistics_groups = 0;
  /// The longest runs of channels that its other tensors allow, beside the image and the output.
  int most_in_run = 16;
  int most_out_run = 16;
  /// Why no shared tile can do it, if that is so.
  std::string refusal = {};
};

TiledBlock tiled_block_of(const Problem& problem);

/// Without the coefficients' size.
PrologueKind prologue_kind_of(Activation activation, const Gathering& gathering);

/// The elements that one aligned access can move along an axis.
int run_along(const TensorDesc& desc, int axis);

}  // namespace faltung::cuda
