// S is at least the magnitude of the result. Sums in f64 are so close that this clears all but a
// few, and of those, a window of zeros needs no sum.
#include <cmath>
#include <numeric>

#include "cpu/algorithms/transformed/sweep_guard.hpp"
#include "problem/accuracy.hpp"

namespace faltung::cpu {
namespace {

class ResultGuard final : public SweepGuard {
 public:
  ResultGuard(const Tiler& tiler, const SweepSizes& sizes, Ledger& own)
      : tiler_(tiler),
        tools_(tiler.tools),
        sizes_(sizes),
        width_(tiler.row_elements(sizes.strip_channels)),
        limit_(wide_transform_error(tiler.problem) / summation_bound(tiler.problem)),
        tone_limit_(tone_error(tiler.correlation) / summation_bound(tiler.problem)) {
    const Index widest = std::max(width_, tiler.row_elements(sizes.stage_channels));
    measures_ = own.reserve(double(lane_rows * widest), sizeof(double));
    peaks_ = own.reserve(double(sizes.tiles * tools_.bundle()), sizeof(double));
    const auto [height, width] = tiler.transform.results;
    const Coordinates tile =
        tiler
            .image_under({.count = {1, 1, height, width, tools_.bundle(), sizes.stage_channels}}, 0)
            .count;
    image_ = own.reserve(tile_elements(tile, image_arrangement(tools_.lanes)), sizeof(double));
    activity_ = own.reserve(pixels_in(tile) + 1, sizeof(Index));
  }

  Index filter_norm_count() const override { return lane_rows * width_; }

  void measure_filter(const Volume& taps, Pointer norms, void* /*scratch*/) const override {
    tools_.magnitudes.measure_lanes({taps.data,
                                     {taps.size[channel_axis], taps.stride[channel_axis]},
                                     {taps.size[y_axis] * taps.size[x_axis], taps.stride[x_axis]},
                                     {width_ / tools_.vector(), tools_.vector()}},
                                    norms);
  }

  void measure_image(const GuardedTask& task, Index stage, const Volume& tile,
                     Index row) const override {
    const Pixels pixels = tools_.pixels_of(tile);
    const Index width = pixels.vectors.count * tools_.vector();
    tools_.magnitudes.measure_lanes(pixels, measures_.in(task.scratch));
    const double* const own = measures_.in(task.scratch).as<double>() + peak_row * width;
    double* const peaks = peaks_.in(task.scratch).as<double>() + row * tools_.bundle();
    if (stage == 0) std::fill_n(peaks, tools_.bundle(), 0);
    for (Index lane = 0; lane < width; ++lane)
      peaks[lane % tools_.bundle()] = std::max(peaks[lane % tools_.bundle()], own[lane]);
  }

  void screen_sums(const GuardedTask& task, Index strip, const Volume& sums,
                   Index row) const override {
    const Window results = tiler_.results_of(task.results, row);
    Pixels pixels = tools_.pixels_of(sums);
    pixels.rows.count = results.count[y_axis];
    pixels.columns.count = results.count[x_axis];
    const Index width = pixels.vectors.count * tools_.vector();
    tools_.magnitudes.measure_lanes(pixels, measures_.in(task.scratch));
    const double* const measures = measures_.in(task.scratch).as<double>();
    const Coordinates& size = tiler_.correlation.shapes.result.size;
    for (Index lane = 0; lane < width; ++lane) {
      const Index member = lane % tools_.bundle();
      const Index channel = lane / tools_.bundle();
      if (results.first[group_axis] + member >= size[group_axis] ||
          results.first[channel_axis] + strip * sizes_.strip_channels + channel >=
              size[channel_axis]) {
        continue;
      }
      double energy = 0;
      for (Index stage = 0; stage < sizes_.stages(); ++stage)
        energy +=
            task.filter_norms.read(stage * task.stage_stride + strip * filter_norm_count() + lane);
      const double peak = peaks_.in(task.scratch).read(row * tools_.bundle() + member);
      double least = (limit_ + tone_limit_) * peak * std::sqrt(energy) +
                     limit_ * measures[peak_row * width + lane];
      if (!std::isfinite(least + measures[energy_row * width + lane]))
        least = std::numeric_limits<double>::quiet_NaN();
      if (measures[least_row * width + lane] >= least) continue;
      pixels.data = sums.data + (channel * sums.stride[channel_axis] + member);
      screen_lane(task, row, member, pixels, least, std::isfinite(energy));
    }
  }

 private:
  void screen_lane(const GuardedTask& task, Index row, Index member, const Pixels& sums,
                   double least, bool has_finite_filter) const {
    const auto [height, width] = tiler_.transform.results;
    const Coordinates& filter = tiler_.correlation.shapes.filter.size;
    const Index pitch = sums.columns.count + filter[x_axis] - 1;
    const Index reach = (filter[y_axis] - 1) * pitch + filter[x_axis];
    const Index* const before = count_active_pixels(task, row, member);
    std::uint8_t* const weak = task.weak + row * height * width;
    for (Index y = 0; y < sums.rows.count; ++y) {
      for (Index x = 0; x < sums.columns.count; ++x) {
        double& sum = sums.data.as<double>()[y * sums.rows.from + x * sums.columns.from];
        if (std::abs(sum) >= least) continue;
        if (has_finite_filter && before[y * pitch + x + reach] == before[y * pitch + x]) {
          sum = 0;
        } else {
          weak[y * width + x] = 1;
        }
      }
    }
  }

  // For each pixel under a tile, row by row: how many before it have a value that is not 0.
  const Index* count_active_pixels(const GuardedTask& task, Index row, Index member) const {
    auto* const counts = activity_.in(task.scratch).as<Index>();
    Index pixels = 0;
    for (Index stage = 0; stage < sizes_.stages(); ++stage) {
      const Batch inputs = sizes_.inputs_of(task.results, stage);
      Window window = tiler_.image_under(tiler_.results_of(inputs, row), stage % sizes_.depth_taps);
      window.first[group_axis] += member;
      window.count[group_axis] = 1;
      window.count[channel_axis] = inputs.channels;
      const Volume tile = tools_.packer.load(task.image, window, image_arrangement(tools_.lanes),
                                             image_.in(task.scratch));
      pixels = window.count[y_axis] * window.count[x_axis];
      if (stage == 0) std::fill_n(counts, pixels + 1, 0);
      for (Index at = 0; at < pixels; ++at) {
        const double* const pixel = tile.data.as<double>() + at * tile.stride[x_axis];
        for (Index c = 0; c < inputs.channels; ++c) counts[at + 1] += pixel[c] == 0 ? 0 : 1;
      }
    }
    std::partial_sum(counts, counts + pixels + 1, counts);
    return counts;
  }

  const Tiler& tiler_;
  const Toolkit& tools_;
  SweepSizes sizes_;
  // The lanes of a strip.
  Index width_;
  double limit_;
  double tone_limit_;
  Ledger::Entry measures_;
  // Of each tile and group.
  Ledger::Entry peaks_;
  Ledger::Entry image_;
  Ledger::Entry activity_;
};

}  // namespace

std::unique_ptr<const SweepGuard> make_result_guard(const Tiler& tiler, const SweepSizes& sizes,
                                                    Ledger& own) {
  return std::make_unique<ResultGuard>(tiler, sizes, own);
}

}  // namespace faltung::cpu
