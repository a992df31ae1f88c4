// Cuts a correlation into the overlapping tiles of a transform, and carries them between tensors
// and spectra. Height and width are transformed. Each tap in depth counts as further channels, and
// a dilation splits the image into lattices that have none.
#pragma once

#include <functional>
#include <vector>

#include "cpu/kernels/transform.hpp"
#include "cpu/tiling/plan_estimate.hpp"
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

  /// How much the transform of one axis magnifies rounding errors, at one of the `length` values
  /// that its inverse gives.
  double gain(int axis, Index position, Index length) const;
};

struct TransformRecipe {
  Problem problem;
  Correlation correlation;
  Toolkit tools;
  Transform transform;
  int threads;
};

/// Forward and backward-data. With `shares_filter`, the filter is transformed once, ahead. Without,
/// each task transforms what it needs, which keeps a large spectrum out of main memory.
PlanEstimate estimate_transformed_sweep(const TransformRecipe& recipe, bool shares_filter);

PlanEstimate estimate_transformed_gradient(const TransformRecipe& recipe);

/// Whether a sweep's groups have too few channels to bound its errors by their norms. It then
/// computes in f64, and its results are their own evidence.
bool is_narrow(const Correlation& correlation, Lanes lanes);

/// That of problem/accuracy.hpp, for its filter.
double tone_error(const Correlation& correlation);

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
  Index first_tile = 0;
  Index tiles = 1;
  Index bundle = 0;
  Index first_channel = 0;
  Index channels = 0;
};

/// Gets each tile of a batch, with its row in the batch, while it is in the cache.
using TileVisitor = std::function<void(const Volume& tile, Index row)>;

class Tiler : public TransformRecipe {
 public:
  explicit Tiler(const TransformRecipe& recipe);

  Index tile_count() const;
  /// The elements of a row of a spectrum with that many channels.
  Index row_elements(Index channels) const;
  /// The results of one row of a batch, without those outside the tensor.
  Window results_of(const Batch& batch, Index row) const;
  /// All of the image under some results.
  Window image_under(Window results, Index depth_tap) const;
  /// The part of that which a tile transforms. The rest is padding.
  Index image_length(int axis) const;
  /// The root mean square of a result's error, before the gains, over that of a sum of terms with
  /// random signs. The points are summed in chains of that length.
  double rounding_error(Index chain) const;
  /// The same at its worst, over the sum of terms that all have one sign.
  double coherent_error(Index chain) const;
  /// To move and transform a batch of that size.
  double cycles_for_image(Index tiles, Index channels) const;
  double cycles_for_result(Index tiles, Index channels) const;

  /// Makes room for batches of up to that size. It has to come before the functions below.
  void reserve(Ledger& own, Index tiles, Index channels);

  void transform_image(const Volume& image, const Batch& batch, Index depth_tap,
                       const Spectrum& spectrum, const TileVisitor& visit, void* scratch) const;
  /// For backward-filter, where the result takes the part of the filter.
  void transform_result(const Volume& result, const Batch& batch, const Spectrum& spectrum,
                        const TileVisitor& visit, void* scratch) const;
  /// `visit` may change the sums. If the destination has a place for its old values, they go there.
  void deliver_result(const Spectrum& spectrum, const Batch& batch, const Destination& destination,
                      const TileVisitor& visit, void* scratch) const;

  /// The part of the filter that meets the channels of `inputs`, in one tap in depth.
  Window filter_window(const Batch& inputs, Index depth_tap, Range results) const;

  /// Between a tile of a filter with one tap in depth, and a spectrum with a row for each channel.
  void transform_taps(TransformKernels::Kernel kernel, const Volume& taps, const Spectrum& spectrum,
                      void* scratch) const;

 private:
  // Calls `visit(results, tiles, row)` for each run of tiles that lie side by side.
  template <class Visit>
  void for_each_run(const Batch& batch, const Visit& visit) const;
  Window image_window(const Window& results, Index depth_tap) const;
  Coordinates usual_run(Index tiles, Index channels) const;
  void visit_tiles(Volume run, Index tiles, Index row, const TileVisitor& visit) const;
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
