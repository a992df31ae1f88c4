#include "cpu/algorithms/transformed/sweep_repair.hpp"

#include <cstring>

#include "cpu/tiling/costs.hpp"

namespace faltung::cpu {

SweepRepair::SweepRepair(const Tiler& tiler, const SweepSizes& sizes, Ledger& own)
    : tiler_(tiler), tools_(tiler.tools), sizes_(sizes) {
  const auto [height, width] = tiler.transform.results;
  const Index bundle = tools_.bundle();
  const Arrangement arrangement = image_arrangement(tools_.lanes);
  tile_ =
      tiler.image_under({.count = {1, 1, height, width, bundle, sizes.stage_channels}}, 0).count;
  const Coordinates taps =
      tiler.filter_window({.channels = sizes.stage_channels}, 0, {0, sizes.strip_channels}).count;
  const double pixels = double(sizes.tiles) * double(tile_results());
  const double run =
      tile_elements({1, 1, 1, width, bundle, sizes.strips * sizes.strip_channels}, arrangement);
  image_ = own.reserve(double(sizes.tiles) * tile_elements(tile_, arrangement), tools_.real_bytes);
  taps_ = own.reserve(tile_elements(taps, filter_arrangement(tools_.lanes)), tools_.real_bytes);
  sums_ = own.reserve(pixels / double(width) * run, tools_.real_bytes);
  finishing_room_ = own.reserve(2 * run, tools_.real_bytes);
  row_table_ = own.reserve_table(pixels);
  column_table_ = own.reserve_table(double(sizes.strip_channels));
  step_table_ = own.reserve_table(double(sizes.stage_channels * taps[y_axis] * taps[x_axis]));
}

bool SweepRepair::has_weak(const std::uint8_t* weak, Index row) const {
  return std::memchr(weak + row * tile_results(), 1, tile_results()) != nullptr;
}

double SweepRepair::cycles(const Batch& results, const std::uint8_t* weak) const {
  const Index count = results.tiles * tile_results();
  if (std::memchr(weak, 1, count) == nullptr) return 0;
  const auto pixels = static_cast<double>(std::count(weak, weak + count, 1));
  double tiles = 0;
  for (Index row = 0; row < results.tiles; ++row) tiles += has_weak(weak, row) ? 1 : 0;
  const Parties& shapes = tiler_.correlation.shapes;
  const Coordinates taps =
      tiler_.filter_window({.channels = sizes_.stage_channels}, 0, {0, results.channels}).count;
  const double steps = double(sizes_.stage_channels * taps[y_axis] * taps[x_axis]);
  const double columns = double(results.channels) / double(tools_.channels_per_vector());
  return double(sizes_.stages()) *
             (tiles * cycles_to_move(shapes.image, tile_) + cycles_to_move(shapes.filter, taps) +
              cycles_to_multiply(pixels, columns, steps)) +
         pixels * double(results.channels * tools_.bundle());
}

Volume SweepRepair::sums_of(const Batch& results, Index pixels, void* scratch) const {
  return make_tile(sums_.in(scratch), {1, 1, 1, pixels, tools_.bundle(), results.channels},
                   image_arrangement(tools_.lanes));
}

void SweepRepair::add_stage(const Parties& parties, const Batch& results, Index stage,
                            const std::uint8_t* weak, void* scratch) const {
  const Batch inputs = sizes_.inputs_of(results, stage);
  const Index depth_tap = stage % sizes_.depth_taps;
  const Arrangement arrangement = image_arrangement(tools_.lanes);
  const Index width = tiler_.transform.results[1];
  const Volume sums = sums_of(results, 1, scratch);
  auto* const rows = row_table_.in(scratch).as<Offsets>();
  Index count = 0;
  Volume image{};
  for (Index row = 0, start = 0; row < results.tiles; ++row) {
    if (!has_weak(weak, row)) continue;
    Window window = tiler_.image_under(tiler_.results_of(inputs, row), depth_tap);
    window.count = tile_;
    image = tools_.packer.load(parties.image, window, arrangement, image_.in(scratch) + start);
    for (Index at = 0; at < tile_results(); ++at) {
      if (weak[row * tile_results() + at] == 0) continue;
      rows[count] = {start + at / width * image.stride[y_axis] + at % width * image.stride[x_axis],
                     count * sums.stride[x_axis]};
      ++count;
    }
    start += tile_[y_axis] * image.stride[y_axis];
  }
  for (Index done = 0; done < results.channels; done += sizes_.strip_channels) {
    const Index channels = std::min(sizes_.strip_channels, results.channels - done);
    const Volume taps = tools_.packer.load(
        parties.filter,
        tiler_.filter_window(inputs, depth_tap, {results.first_channel + done, channels}),
        filter_arrangement(tools_.lanes), taps_.in(scratch));
    const auto over = [&](Axis axis) {
      return Loop{taps.size[axis], image.stride[axis], taps.stride[axis]};
    };
    const Index vector = tools_.vector();
    tools_.multiply({image_.in(scratch),
                     taps.data,
                     sums.data + done * tools_.bundle(),
                     {rows, rows + count},
                     list_offsets(column_table_.in(scratch).as<Offsets>(),
                                  {{channels / tools_.channels_per_vector(), vector, vector}}),
                     list_offsets(step_table_.in(scratch).as<Offsets>(),
                                  {over(channel_axis), over(y_axis), over(x_axis)}),
                     stage > 0});
  }
}

void SweepRepair::run(const Parties& parties, const Destination& destination, const Batch& results,
                      const std::uint8_t* weak, void* scratch) const {
  for (Index stage = 0; stage < sizes_.stages(); ++stage)
    add_stage(parties, results, stage, weak, scratch);
  const Index width = tiler_.transform.results[1];
  Index done = 0;
  for (Index row = 0; row < results.tiles; ++row) {
    if (!has_weak(weak, row)) continue;
    const Window tile = tiler_.results_of(results, row);
    for (Index y = 0; y < tile.count[y_axis]; ++y) {
      const std::uint8_t* const line = weak + row * tile_results() + y * width;
      for (const std::uint8_t* first = std::find(line, line + width, 1); first < line + width;) {
        const std::uint8_t* const end = std::find(first, line + width, 0);
        Window window = tile;
        window.first[y_axis] += y * tile.step[y_axis];
        window.first[x_axis] += (first - line) * tile.step[x_axis];
        window.count[y_axis] = 1;
        window.count[x_axis] = end - first;
        Volume sums = sums_of(results, end - first, scratch);
        sums.data = sums.data + done * sums.stride[x_axis];
        tools_.packer.deliver(sums, image_arrangement(tools_.lanes), destination, window,
                              finishing_room_.in(scratch));
        done += end - first;
        first = std::find(end, line + width, 1);
      }
    }
  }
}

}  // namespace faltung::cpu
