// Under each tap, Cauchy and Schwarz bound the sum over the channels from below by the pixel's two
// norms and two numbers of the filter (see TapRow). Result channels are scaled to one size, and the
// worst of them stands for all, so the test costs a few operations for each pixel. One that fails
// it is tested again with each result channel's own numbers.
#include <algorithm>
#include <cmath>

#include "cpu/algorithms/transformed/sweep_guard.hpp"
#include "problem/accuracy.hpp"

namespace faltung::cpu {
namespace {

// The bound is at most a fifth of S, unless the image lies on a tap's smallest weights alone. So
// this many standard deviations of the error in the bound are fifteen or more in S.
constexpr double norm_deviations = 3;
constexpr double coherent_share = 0.5;

class NormGuard final : public SweepGuard {
 public:
  NormGuard(const Tiler& tiler, const SweepSizes& sizes, Ledger& own)
      : tiler_(tiler), kernels_(tiler.tools.magnitudes), sizes_(sizes) {
    const Coordinates& filter = tiler.correlation.shapes.filter.size;
    const auto [height, width] = tiler.transform.results;
    pitch_ = width + filter[x_axis] - 1;
    tile_pixels_ = (height + filter[y_axis] - 1) * pitch_;
    taps_.resize(filter[y_axis] * filter[x_axis]);
    list_offsets(taps_.data(), {{filter[y_axis], pitch_}, {filter[x_axis], 1}});
    const double bound = summation_bound(tiler.problem);
    for (Index at = 0; at < height * width; ++at) {
      limits_.push_back(norm_deviations * tiler.rounding_error(sizes.stage_channels) / bound *
                        tiler.transform.gain(0, at / width, height) *
                        tiler.transform.gain(1, at % width, width));
    }
    coherent_limit_ = coherent_share * tiler.coherent_error(sizes.stage_channels) / bound;

    const Index real_bytes = tiler.tools.real_bytes;
    const auto stages = static_cast<double>(stages_);
    stage_pixels_ = sizes.tiles * tile_pixels_ + tiler.tools.vector();
    norms_ = own.reserve(2 * stages * double(stage_pixels_), real_bytes);
    bounds_ = own.reserve(double(stage_pixels_), real_bytes);
    worst_ = own.reserve(stages * double(norm_rows()), real_bytes);
    scales_ = own.reserve(double(sizes.strips * sizes.strip_channels), real_bytes);
    vector_table_ = own.reserve_table(double(sizes.strips * sizes.strip_channels));
    room_ =
        own.reserve(double(sizes.stage_channels + 1) * double(tiler.tools.vector()), real_bytes);
    doubtful_ = own.reserve(double(height * width), sizeof(DoubtfulPixel));
    energies_ = own.reserve(stages * double(sizes.tiles), sizeof(Energy));
  }

  Index filter_norm_count() const override { return norm_rows() * sizes_.strip_channels; }

  void measure_filter(const Volume& taps, Pointer norms, void* scratch) const override {
    kernels_.measure_taps({taps.data,
                           {taps.size[channel_axis], taps.stride[channel_axis]},
                           {std::ssize(taps_), taps.stride[x_axis]},
                           {sizes_.strip_channels / tiler_.tools.vector()}},
                          norms, room_.in(scratch));
  }

  void measure_image(const GuardedTask& task, Index stage, const Volume& tile,
                     Index row) const override {
    const Pointer one = norms_.in(task.scratch) + (2 * stage * stage_pixels_ + row * tile_pixels_);
    const Pointer two = one + stage_pixels_;
    const Pixels pixels = tiler_.tools.pixels_of(tile);
    const Energy energy = kernels_.measure_pixels(pixels, one, two, room_.in(task.scratch));
    const Index count = pixels.rows.count * pixels.columns.count;
    const Index channels = sizes_.inputs_of({}, stage).channels;
    energies_.in(task.scratch).as<Energy>()[row * stages_ + stage] = {
        energy.total / double(count * channels), energy.spread / double(count)};
    if (count == tile_pixels_) return;
    for (const Pointer norms : {one, two})
      add_padding(norms, pixels.rows.count, pixels.columns.count);
  }

  void screen_task(const GuardedTask& task) const override {
    const Index vector = tiler_.tools.vector();
    const Index width = sizes_.strip_channels;
    const auto vectors =
        list_offsets(vector_table_.in(task.scratch).as<Offsets>(),
                     {{ceil_div(task.results.channels, width), filter_norm_count(), width},
                      {width / vector, vector, vector}});
    const FilterNorms filter{task.filter_norms,
                             vectors.first(task.results.channels / vector),
                             width,
                             {stages_, task.stage_stride},
                             std::ssize(taps_),
                             scales_.in(task.scratch)};
    const double largest_filter = kernels_.reduce_taps(filter, worst_.in(task.scratch));
    kernels_.bound_pixels(norms_from(task, 0), stages_, worst_.in(task.scratch),
                          bounds_.in(task.scratch),
                          task.results.tiles * tile_pixels_ - taps_.back().from);
    for (Index row = 0; row < task.results.tiles; ++row)
      screen_tile(task, filter, row, largest_filter);
  }

 private:
  Index norm_rows() const { return tap_rows + 2 * std::ssize(taps_); }

  PixelNorms norms_from(const GuardedTask& task, Index pixel) const {
    const Pointer ones = norms_.in(task.scratch) + pixel;
    return {ones, ones + stage_pixels_, 2 * stage_pixels_, taps_};
  }

  // Spreads the rows of a tile that is shorter than its windows, and puts zeros after them.
  void add_padding(Pointer norms, Index rows, Index columns) const {
    for (Index at = tile_pixels_ - 1; at >= 0; --at) {
      const bool is_loaded = at / pitch_ < rows && at % pitch_ < columns;
      norms.write(at, is_loaded ? norms.read(at / pitch_ * columns + at % pitch_) : 0);
    }
  }

  void screen_tile(const GuardedTask& task, const FilterNorms& filter, Index row,
                   double largest_filter) const {
    const Energy* const image = energies_.in(task.scratch).as<Energy>() + row * stages_;
    double variance = 0;
    double coherent_sum = 0;
    for (Index stage = 0; stage < stages_; ++stage) {
      const Pointer worst = worst_.in(task.scratch) + stage * norm_rows();
      variance +=
          worst.read(total_row) * image[stage].total + worst.read(spread_row) * image[stage].spread;
      coherent_sum += worst.read(coherence_row) * std::sqrt(image[stage].total);
    }
    const double typical = std::sqrt(variance);
    const double coherent = coherent_limit_ * coherent_sum;
    const Pointer bounds = bounds_.in(task.scratch) + row * tile_pixels_;
    // A transform's values outgrow its results, and must not overflow.
    const bool is_in_range = typical * largest_filter < (bounds.element_bytes == 4 ? 1e30 : 1e300);
    const auto [height, width] = tiler_.transform.results;
    auto* const doubtful = doubtful_.in(task.scratch).as<DoubtfulPixel>();
    std::size_t count = 0;
    for (Index y = 0, at = 0; y < height; ++y) {
      for (Index x = 0; x < width; ++x, ++at) {
        const Index pixel = y * pitch_ + x;
        doubtful[count] = {pixel, limits_[at], task.weak + row * height * width + at};
        count += is_in_range && bounds.read(pixel) >= limits_[at] * typical + coherent ? 0 : 1;
      }
    }
    if (count == 0) return;
    const Coordinates inside = tiler_.results_of(task.results, row).count;
    DoubtfulPixel* end = doubtful + count;
    if (inside[y_axis] < height || inside[x_axis] < width) {
      end = std::remove_if(doubtful, end, [&](const DoubtfulPixel& one) {
        return one.pixel / pitch_ >= inside[y_axis] || one.pixel % pitch_ >= inside[x_axis];
      });
    }
    if (is_in_range) {
      kernels_.mark_weak_pixels(norms_from(task, row * tile_pixels_), filter, image,
                                {doubtful, end}, coherent_limit_);
    } else {
      for (const DoubtfulPixel& one : std::span(doubtful, end)) *one.is_weak = 1;
    }
  }

  const Tiler& tiler_;
  MagnitudeKernels kernels_;
  SweepSizes sizes_;
  Index stages_ = sizes_.stages();
  // The norms of a tile's pixels lie row by row, and the tiles follow each other.
  Index pitch_;
  Index tile_pixels_;
  Index stage_pixels_;
  std::vector<Offsets> taps_;
  // The least bound of each result of a tile, over the size of a sum with random signs.
  std::vector<double> limits_;
  double coherent_limit_;
  Ledger::Entry norms_;
  Ledger::Entry bounds_;
  Ledger::Entry worst_;
  Ledger::Entry scales_;
  Ledger::Entry vector_table_;
  Ledger::Entry room_;
  Ledger::Entry doubtful_;
  // For each tile and stage: the mean square, and the spread of that of the channels.
  Ledger::Entry energies_;
};

}  // namespace

std::unique_ptr<const SweepGuard> make_norm_guard(const Tiler& tiler, const SweepSizes& sizes,
                                                  Ledger& own) {
  return std::make_unique<NormGuard>(tiler, sizes, own);
}

}  // namespace faltung::cpu
