// What the hosts of the two dense kernels share: their tiles and their blocks.
#pragma once

#include "cuda/algorithms/dense/shape.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "cuda/tiling/staging.hpp"

namespace faltung::cuda {

using DenseLayout = KernelLayout<DenseShape>;

struct DenseParams {
  Extents tile;
  /// The input channels of a buffer.
  int channels;
  /// Those that multiply.
  int warpgroups;
  /// The output channels of a gradient's product.
  int columns = 0;
};

class Dense : public KernelFamilyOf<DenseParams, DenseLayout> {
 public:
  Dense(Correlation correlation, const GpuLimits& limits)
      : c_(std::move(correlation)), limits_(limits) {}

 protected:
  /// Tiles of up to `most` pixels that cover the output with little waste.
  std::vector<Extents> tiles_up_to(int most) const;

  /// With its windows, its warpgroups and its input tile.
  std::optional<DenseShape> begin_shape(const DenseParams& params) const;

  /// Gives a shared tile its chunks, each with room for `slots` rows of 16 bytes.
  void cut_into_chunks(SharedTile& smem, int slots, int chunks) const;

  /// Suits the units of a shared tile to its producers. A group has `fan` channels in its image.
  void fit_units(SharedTile& smem, const DenseShape& shape, const ImageLayout& layout,
                 int fan) const;

  /// Gives the shape as many buffers as fit beside `other_size` elements. Nothing if two do not.
  std::optional<Block> fit_buffers(DenseShape& shape, int buffer_size, int other_size,
                                   int least_bytes = 0) const;

  /// Of a block's mean warp, from the work of a producer and of a multiplying warp, which overlap.
  static Cost mean_cost(const DenseShape& shape, const Cost& loading, const Cost& multiplying);

  /// Of one warp, for one product with this many columns.
  static Cost product_cost(int columns);

  int chunk() const { return 16 / c_.element_bytes(); }
  const Correlation& correlation() const { return c_; }
  const GpuLimits& limits() const { return limits_; }

 private:
  /// The slots that an axis of the input tile takes.
  int lay_out_axis(DenseShape& shape, int axis, int tile) const;

  Correlation c_;
  GpuLimits limits_;
};

/// Each of the `threads` packs one lane's weights under all taps.
Packing dense_packing(const Correlation& correlation, const DenseShape& shape, Index threads);

FamilyOffer dense_sweep(const Correlation& correlation, const GpuLimits& limits);
FamilyOffer dense_gradient(const Problem& problem, const Correlation& correlation,
                           const GpuLimits& limits);

}  // namespace faltung::cuda
