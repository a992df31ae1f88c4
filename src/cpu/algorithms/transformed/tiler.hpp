// Cuts a correlation into the overlapping tiles of a transform, and carries them between tensors
// and spectra. Height and width are transformed. Each tap in depth counts as further channels, and
// a dilation splits the image into lattices that have none.
#pragma once

#include <vector>

#include "cpu/kernels/transform.hpp"
#include "cpu/tiling/draft.hpp"
#include "cpu/tiling/tasks.hpp"
#include "cpu/tiling/toolkit.hpp"

namespace faltung::cpu {

/// Pairs are height, then width.
struct Transform {
  TransformKernels kernels;
  std::array<Index, 2> sizes;
  std::array<Index, 2> results;
  Index points;
  /// To transform one vector's tile.
  double cycles;
  bool is_fourier;
};

struct TransformRecipe {
  Correlation correlation;
  Toolkit tools;
  Transform transform;
  int threads;
};

/// Forward and backward-data. With `shares_filter`, the filter is transformed once, ahead. Without,
/// each task transforms what it needs, which keeps a large spectrum out of main memory.
Draft draft_transformed_sweep(const TransformRecipe& recipe, bool shares_filter);

Draft draft_transformed_gradient(const TransformRecipe& recipe);

/// Why no transform takes the problem, or nothing.
std::string refusal_to_transform(const Problem& problem);

/// An array of points, rows and channels. A row is a tile, or a channel of a filter.
struct Spectrum {
  Spectrum(Pointer data, Index rows, Index row_elements);
  /// In one point, for any spectrum up to that size.
  static double most_elements(double rows, double row_elements);

  Pointer data;
  Index row_stride;
  Index point_stride;
};

/// Consecutive tiles, and a window of one bundle's channels in them.
struct Batch {
  Index first_tile;
  Index tiles;
  Index bundle;
  Index first_channel;
  Index channels;
};

class Tiler : public TransformRecipe {
 public:
  explicit Tiler(const TransformRecipe& recipe);

  Index tile_count() const;
  /// The elements of a row of a spectrum with that many channels.
  Index row_elements(Index channels) const;
  /// To move and transform a batch of that size.
  double cycles_for_image(Index tiles, Index channels) const;
  double cycles_for_result(Index tiles, Index channels) const;

  /// Makes room for batches of up to that size. It has to come before the functions below.
  void reserve(Ledger& own, Index tiles, Index channels);

  void transform_image(const Volume& image, const Batch& batch, Index depth_tap,
                       const Spectrum& spectrum, void* scratch) const;
  /// For backward-filter, where the result takes the part of the filter.
  void transform_result(const Volume& result, const Batch& batch, const Spectrum& spectrum,
                        void* scratch) const;
  void deliver_result(const Spectrum& spectrum, const Batch& batch, const Destination& destination,
                      void* scratch) const;

  /// Between a tile of a filter with one tap in depth, and a spectrum with a row for each channel.
  void transform_taps(TransformKernels::Kernel kernel, const Volume& taps, const Spectrum& spectrum,
                      void* scratch) const;

 private:
  // Calls `visit(results, tiles, row)` for each run of tiles that lie side by side.
  template <class Visit>
  void for_each_run(const Batch& batch, const Visit& visit) const;
  Window image_window(Window results, Index depth_tap) const;
  Coordinates usual_run(Index tiles, Index channels) const;
  Index image_length(int axis) const;
  TransformJob job_for(const Volume& tile, const Spectrum& spectrum, void* scratch) const;
  TransformJob job_for_run(const Volume& tile, Index tiles, const Spectrum& spectrum, Index row,
                           void* scratch) const;

  std::array<Index, 2> lattices_{};
  // In each lattice.
  std::array<Index, 2> tiles_{};
  std::array<std::vector<std::byte>, 2> roots_;
  Ledger::Entry tile_;
  Ledger::Entry finishing_room_;
  Ledger::Entry transform_room_;
};

}  // namespace faltung::cpu
