// Depthwise layers. A task takes a piece of one row of results, in every phase.
#include "algorithm/preparing_plan.hpp"
#include "cpu/algorithms/indirect/indirect.hpp"
#include "cpu/tiling/costs.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {
namespace {

// Every width of the kernel divides it.
constexpr Index most_results = 112;
// The rows under a piece stay in the cache for the next row of results.
constexpr Index most_piece_floats = 16384;
constexpr Index least_tasks_per_thread = 6;
constexpr Index least_part_vectors = 8;
constexpr Arrangement vector_arrangement{
    {channel_axis, outer_axis, z_axis, y_axis, x_axis, group_axis}};

// The fewest results to spare, where a narrow kernel loads more for each.
Index width_for(Index results) {
  return std::ranges::min(slide_widths, {},
                          [&](Index width) { return ceil_div(results, width) * (width + 1); });
}

struct IndirectSlides {
  IndirectSlides(const Correlation& correlation, int threads)
      : correlation(correlation),
        grids(list_phases(correlation)),
        team{threads},
        channels(correlation.shapes.result.size[group_axis]),
        vectors(ceil_div(channels, kernels.lanes)),
        results(grids[0].results) {
    for (const PhaseGrid& grid : grids) all_taps += grid.taps;
    const Index most = std::clamp(most_piece_floats / channels, slide_widths[0], most_results);
    piece = ceil_div(results[x_axis], ceil_div(results[x_axis], most));
    piece = round_up(piece, width_for(piece));
    const Index wanted = threads == 1 ? 1 : ceil_div(least_tasks_per_thread * threads, tasks());
    const Index parts = std::clamp<Index>(vectors / least_part_vectors, 1, wanted);
    part_vectors = vectors / parts;
    channel_parts = parts;
  }

  Index pieces() const { return ceil_div(results[x_axis], piece); }
  Index tasks() const {
    return results[outer_axis] * results[z_axis] * pieces() * results[y_axis] * channel_parts;
  }

  double cycles() const {
    const double sums = double(piece) * double(vectors) / double(channel_parts);
    const auto phases = static_cast<double>(grids.size());
    const double task = sums * (0.6 * double(all_taps) + 3 * phases) + 300 * phases;
    return task * double(ceil_div<Index>(tasks(), team.threads)) +
           100 * double(vectors) / team.threads;
  }

  Correlation correlation;
  std::vector<PhaseGrid> grids;
  IndirectKernels kernels = indirect_kernels();
  Team team;
  Index channels;
  Index vectors;
  // Of the first phase, which has the most.
  Coordinates results;
  Index all_taps = 0;
  Index piece = 0;
  // The last part also takes what is left over.
  Index channel_parts = 1;
  Index part_vectors = 0;
};

class IndirectSlidePlan final : public PreparingPlan, private IndirectSlides {
 public:
  explicit IndirectSlidePlan(const IndirectSlides& slides)
      : IndirectSlides(slides), zeros_(channels) {
    const Coordinates& filter = correlation.shapes.filter.size;
    const Index taps = filter[z_axis] * filter[y_axis] * filter[x_axis];
    const Index room = piece + slide_widths[0];
    packed_ =
        team.shared.reserve(double(vectors) * double(all_taps * kernels.lanes), sizeof(float));
    input_table_ = team.own.reserve(double(taps * 2 * room), sizeof(float*));
    output_table_ = team.own.reserve(double(room), sizeof(float*));
    rows_ = team.own.reserve(double(2 * taps), sizeof(IndirectSlide::Row));
    spare_ = team.own.reserve(double(channels), sizeof(float));
  }

  std::size_t workspace_bytes() const override { return team.workspace_bytes(); }
  std::size_t prepared_bytes() const override { return team.shared.bytes(); }

  void prepare(const void* w, void* prepared, void* /*workspace*/,
               Stream /*stream*/) const override {
    const Volume filter = correlation.bind({.w = w}).filter;
    const Index lanes = kernels.lanes;
    const Index stride = filter.stride[group_axis];
    auto* to = packed_.in(prepared).as<float>();
    for (const PhaseGrid& grid : grids) {
      const Window window = grid.filter_window(correlation);
      for (Index tap = 0; tap < grid.taps; ++tap, to += lanes) {
        const float* from = filter.data.as<float>();
        for (Index rest = tap; const Axis axis : {x_axis, y_axis, z_axis}) {
          from += (window.first[axis] + rest % window.count[axis] * window.step[axis]) *
                  filter.stride[axis];
          rest /= window.count[axis];
        }
        for (Index vector = 0; vector < vectors; ++vector) {
          const Index first = std::min(vector * lanes, channels - lanes);
          for (Index lane = 0; lane < lanes; ++lane)
            to[vector * all_taps * lanes + lane] = from[(first + lane) * stride];
        }
      }
    }
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    const Parties parties = correlation.bind(tensors);
    team.for_each_task(tasks(), workspace, [&](Index number, void* scratch) {
      const auto next_digit = [&](Index count) {
        return std::exchange(number, number / count) % count;
      };
      const Index part = next_digit(channel_parts);
      Coordinates place{};
      place[y_axis] = next_digit(results[y_axis]);
      place[x_axis] = next_digit(pieces()) * piece;
      place[z_axis] = next_digit(results[z_axis]);
      place[outer_axis] = number;
      const Index first = part * part_vectors * kernels.lanes;
      const Range own{first,
                      part + 1 == channel_parts ? channels - first : part_vectors * kernels.lanes};
      const float* filter = static_cast<const float*>(tensors.w) + first * all_taps;
      for (const PhaseGrid& grid : grids) {
        const auto is_inside = [&](Axis axis) { return place[axis] < grid.results[axis]; };
        if (std::ranges::all_of(spatial_axes, is_inside))
          slide({correlation, grid, parties, 0, zeros_.data()}, place, own, filter, scratch);
        filter += grid.taps * kernels.lanes;
      }
    });
  }

 private:
  static Index run_taps_for(Index taps) {
    // The fewest loads: one for each run and each single tap.
    return std::ranges::min({7, 5, 3}, {}, [&](Index run) { return taps / run + taps % run; });
  }

  void slide(const PixelLister& lister, const Coordinates& place, Range own, const float* filter,
             void* scratch) const {
    const Index count = std::min(piece, lister.grid.results[x_axis] - place[x_axis]);
    const Index width = width_for(count);
    const std::span outputs(output_table_.in(scratch).as<float*>(), round_up(count, width));
    lister.list_outputs(place, outputs.first(count));
    std::ranges::fill(outputs.subspan(count), spare_.in(scratch).as<float>());
    // What the workspace held could be subnormal, and slow.
    if (correlation.epilogue.beta != 0) std::fill_n(spare_.in(scratch).as<float>(), channels, 0.0F);
    const std::optional<Volume>& bias = lister.parties.bias;
    IndirectSlide job{
        .run_taps = run_taps_for(lister.grid.phases[x_axis].taps),
        .result_step = std::min<Index>(correlation.along(x_axis).image_step, 2),
        .width = width,
        .filter = filter,
        .vector_stride = all_taps * kernels.lanes,
        .channels = own.count,
        .output = {outputs, own.first, bias ? bias->data.as<float>() + own.first : nullptr,
                   correlation.epilogue}};
    list_rows(lister, place, job, scratch);
    std::array<std::uintptr_t, 2> next_rows{};
    job.next_rows = list_next_rows(lister, place, next_rows);
    kernels.slide(job);
    job.output.pixels = outputs.first(count);
    kernels.activate(job.output, own.count);
  }

  // The hardware does not foresee them, since a kernel goes through many pixels side by side.
  std::span<const std::uintptr_t> list_next_rows(const PixelLister& lister, Coordinates place,
                                                 std::span<std::uintptr_t> table) const {
    const PhaseGrid& grid = lister.grid;
    const CorrelationAxis& along = correlation.along(x_axis);
    if (channel_parts > 1 || along.image_step > 2 || &grid != grids.data() ||
        lister.parties.image.stride[x_axis] != channels)
      return {};
    const bool has_rows = results[y_axis] > 1;
    ++place[y_axis];
    const Index first = (place[x_axis] + (has_rows ? 0 : piece)) * along.image_step;
    if (!has_rows) place[y_axis] = 0;
    const Index taps = grid.phases[y_axis].taps;
    const Index most = std::min({taps, correlation.along(y_axis).image_step, Index(table.size())});
    std::size_t count = 0;
    for (Index tap = taps - most; tap < taps; ++tap) {
      if (const float* row = lister.image_row(place, grid.phases[z_axis].taps - 1, tap))
        table[count++] = reinterpret_cast<std::uintptr_t>(row) + first * channels * sizeof(float);
    }
    return table.first(count);
  }

  void list_rows(const PixelLister& lister, const Coordinates& place, IndirectSlide& job,
                 void* scratch) const {
    const PhaseGrid& grid = lister.grid;
    const CorrelationAxis& along = correlation.along(x_axis);
    const Index taps = grid.phases[x_axis].taps;
    const bool has_runs = along.tap_step == 1 && along.image_step <= 2;
    const Index in_runs = has_runs ? taps / job.run_taps * job.run_taps : 0;
    const Index first = grid.phases[x_axis].start + place[x_axis] * along.image_step;
    const std::size_t count = job.output.pixels.size();
    const float** table = input_table_.in(scratch).as<const float*>();
    const auto list = [&](const float* row, Index from, Index step, std::size_t size) {
      lister.list_inputs(row, from, step, {table, size});
      return std::exchange(table, table + size);
    };
    auto* const runs = rows_.in(scratch).as<IndirectSlide::Row>();
    auto* const single_taps = runs + grid.taps;
    auto* run = runs;
    auto* single_tap = single_taps;
    for (Index z = 0, tap = 0; z < grid.phases[z_axis].taps; ++z) {
      for (Index y = 0; y < grid.phases[y_axis].taps; ++y, tap += taps) {
        const float* const row = lister.image_row(place, z, y);
        if (row == nullptr) continue;
        const float** const columns =
            in_runs == 0 ? nullptr : list(row, first, 1, (count - 1) * along.image_step + in_runs);
        for (Index x = 0; x < in_runs; x += job.run_taps)
          *run++ = {columns + x, (tap + x) * kernels.lanes};
        for (Index x = in_runs; x < taps; ++x)
          *single_tap++ = {list(row, first + x * along.tap_step, along.image_step, count),
                           (tap + x) * kernels.lanes};
      }
    }
    job.runs = {runs, run};
    job.single_taps = {single_taps, single_tap};
  }

  std::vector<float> zeros_;
  Ledger::Entry packed_;
  Ledger::Entry input_table_;
  Ledger::Entry output_table_;
  Ledger::Entry rows_;
  // For the results past the end of a row.
  Ledger::Entry spare_;
};

}  // namespace

PlanEstimate estimate_indirect_slide(const Correlation& correlation, int threads) {
  const IndirectSlides slides(correlation, threads);
  return {slides.cycles(), 0, [slides] { return std::make_shared<IndirectSlidePlan>(slides); }};
}

}  // namespace faltung::cpu
