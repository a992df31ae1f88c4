#include "cpu/algorithms/indirect/slide_tables.hpp"

namespace faltung::cpu {

Index piece_for(Index results, Index channels) {
  // Every width of the kernels divides it.
  constexpr Index most_results = 112;
  constexpr Index most_floats = 16384;
  const Index most = std::clamp(most_floats / channels, slide_widths[0], most_results);
  return ceil_div(results, ceil_div(results, most));
}

Coordinates place_of_piece(const Coordinates& results, Index piece, Index number) {
  const auto next_digit = [&](Index count) {
    return std::exchange(number, number / count) % count;
  };
  Coordinates place{};
  place[y_axis] = next_digit(results[y_axis]);
  place[x_axis] = next_digit(ceil_div(results[x_axis], piece)) * piece;
  place[z_axis] = next_digit(results[z_axis]);
  place[outer_axis] = number;
  return place;
}

SlideTables::SlideTables(const Correlation& correlation, Index most_results, Ledger& own,
                         bool makes_runs)
    : makes_runs_(makes_runs), zeros_(correlation.shapes.result.size[group_axis]) {
  const Coordinates& filter = correlation.shapes.filter.size;
  const Index taps = filter[z_axis] * filter[y_axis] * filter[x_axis];
  for (const PhaseGrid& grid : list_phases(correlation)) all_taps_ += grid.taps;
  inputs_ = own.reserve(double(taps * 2 * most_results), sizeof(float*));
  rows_ = own.reserve(double(2 * taps), sizeof(SlideInput::Row));
  next_rows_ = own.reserve(most_next_rows, sizeof(std::uintptr_t));
}

SlideInput SlideTables::list(const PixelLister& lister, const Coordinates& place, Index count,
                             void* scratch) const {
  const PhaseGrid& grid = lister.grid;
  const CorrelationAxis& along = lister.correlation.along(x_axis);
  const Index taps = grid.phases[x_axis].taps;
  // The fewest loads: one for each run and each single tap.
  const auto loads = [&](Index run) { return taps / run + taps % run; };
  SlideInput input{.run_taps = std::ranges::min({7, 5, 3}, {}, loads),
                   .result_step = std::min<Index>(along.image_step, 2),
                   .vector_stride = all_taps_ * lanes_};
  const bool has_runs = makes_runs_ && along.tap_step == 1 && along.image_step <= 2;
  const Index in_runs = has_runs ? taps / input.run_taps * input.run_taps : 0;
  const Index first = grid.phases[x_axis].start + place[x_axis] * along.image_step;
  const float** table = inputs_.in(scratch).as<const float*>();
  const auto list = [&](const float* row, Index from, Index step, Index size) {
    lister.list_inputs(row, from, step, {table, std::size_t(size)});
    return std::exchange(table, table + size);
  };
  auto* const runs = rows_.in(scratch).as<SlideInput::Row>();
  auto* const single_taps = runs + grid.taps;
  auto* run = runs;
  auto* single_tap = single_taps;
  for (Index z = 0, tap = 0; z < grid.phases[z_axis].taps; ++z) {
    for (Index y = 0; y < grid.phases[y_axis].taps; ++y, tap += taps) {
      const float* const row = lister.image_row(place, z, y);
      if (row == nullptr) continue;
      const float** const columns =
          in_runs == 0 ? nullptr : list(row, first, 1, (count - 1) * along.image_step + in_runs);
      for (Index x = 0; x < in_runs; x += input.run_taps)
        *run++ = {columns + x, (tap + x) * lanes_};
      for (Index x = in_runs; x < taps; ++x)
        *single_tap++ = {list(row, first + x * along.tap_step, along.image_step, count),
                         (tap + x) * lanes_};
    }
  }
  input.runs = {runs, run};
  input.single_taps = {single_taps, single_tap};
  return input;
}

void SlideTables::list_next(const PixelLister& lister, Coordinates place, Index piece,
                            SlideInput& input, void* scratch) const {
  const PhaseGrid& grid = lister.grid;
  const Index channels = std::ssize(zeros_);
  const Index step = lister.correlation.along(x_axis).image_step;
  const bool has_rows = grid.results[y_axis] > 1;
  place[has_rows ? y_axis : x_axis] += has_rows ? 1 : piece;
  const bool is_inside =
      place[y_axis] < grid.results[y_axis] && place[x_axis] < grid.results[x_axis];
  if (is_inside && lister.rings.result == 0 && lister.parties.result.stride[x_axis] == channels &&
      lister.correlation.along(x_axis).period == 1) {
    float* first = nullptr;
    lister.list_outputs(place, {&first, 1});
    input.next_results = reinterpret_cast<std::uintptr_t>(first);
  }
  if (step > 2 || lister.rings.image > 0 || lister.parties.image.stride[x_axis] != channels) return;
  const Index taps = grid.phases[y_axis].taps;
  const Index most = std::min({taps, lister.correlation.along(y_axis).image_step, most_next_rows});
  auto* const table = next_rows_.in(scratch).as<std::uintptr_t>();
  std::size_t count = 0;
  for (Index tap = taps - most; tap < taps; ++tap) {
    if (const float* row = lister.image_row(place, grid.phases[z_axis].taps - 1, tap)) {
      table[count++] =
          reinterpret_cast<std::uintptr_t>(row) + place[x_axis] * step * channels * sizeof(float);
    }
  }
  input.next_rows = {table, count};
}

}  // namespace faltung::cpu
