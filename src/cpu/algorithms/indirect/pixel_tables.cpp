#include "cpu/algorithms/indirect/pixel_tables.hpp"

namespace faltung::cpu {
namespace {

// Each entry stands for all taps along x. Those that reach into the padding get a copy in `room`,
// which moves on.
void list_joined(const PixelLister& lister, const float* row, Index first,
                 std::span<const float*> table, float*& room) {
  const Index step = lister.correlation.along(x_axis).image_step;
  lister.list_inputs(row, first, step, table);
  if (row == nullptr) return;
  const Index size = lister.parties.image.size[x_axis];
  const Index channels = lister.parties.image.size[channel_axis];
  const Index taps = lister.grid.phases[x_axis].taps;
  const auto copy = [&](Index at) {
    const Index start = first + at * step;
    const Index begin = std::max<Index>(start, 0);
    const Index end = std::min(start + taps, size);
    if (end - begin == taps) return false;
    if (begin >= end) return true;
    std::fill_n(room, taps * channels, 0.0F);
    std::copy(row + begin * channels, row + end * channels, room + (begin - start) * channels);
    table[at] = std::exchange(room, room + taps * channels);
    return true;
  };
  Index begin = 0;
  while (begin < std::ssize(table) && copy(begin)) ++begin;
  for (Index last = std::ssize(table) - 1; last > begin && copy(last);) --last;
}

}  // namespace

NextBytes image_after(const PixelLister& lister, Range pixels) {
  const PhaseGrid& grid = lister.grid;
  const Volume& image = lister.parties.image;
  const Index next = pixels.first + pixels.count;
  const Index step = lister.correlation.along(x_axis).image_step;
  const Index rows = lister.correlation.along(y_axis).image_step;
  if (grid.taps == 0 || next == grid.results[outer_axis] * grid.pixels() ||
      image.stride[x_axis] != image.size[channel_axis] || step > grid.phases[x_axis].taps ||
      rows > grid.phases[y_axis].taps)
    return {};
  const Coordinates place = grid.place_of(next);
  const float* const row =
      lister.image_row(place, grid.phases[z_axis].taps - 1, grid.phases[y_axis].taps - rows);
  if (row == nullptr) return {};
  const Index pixel_bytes = image.size[channel_axis] * Index{sizeof(float)};
  return {reinterpret_cast<std::uintptr_t>(row) + place[x_axis] * step * pixel_bytes,
          pixels.count * step * rows * pixel_bytes};
}

PixelTables::PixelTables(const Correlation& correlation, Index most_taps, Index most_pixels,
                         bool joins, Ledger& own)
    : most_pixels_(most_pixels), joins_(joins) {
  const Parties& shapes = correlation.shapes;
  const Index channels = shapes.image.size[channel_axis];
  zeros_.resize(channels * (joins ? shapes.filter.size[x_axis] : 1));
  inputs_ = own.reserve(double(most_taps * most_pixels), sizeof(float*));
  outputs_ = own.reserve(double(most_pixels), sizeof(float*));
  visible_outputs_ = own.reserve(double(most_pixels), sizeof(float*));
  bias_ = own.reserve(double(shapes.result.size[channel_axis]), sizeof(float));
  if (gathers_patches(correlation)) patches_.emplace(correlation, most_pixels, own);
  if (!joins || patches_) return;
  const Index width =
      std::max<Index>(1, shapes.result.size[x_axis] / correlation.along(x_axis).period);
  const Index at_ends = (most_pixels / width + 2) * 2 * shapes.filter.size[x_axis];
  copies_ =
      own.reserve(double(std::min(most_pixels, at_ends) * most_taps * channels), sizeof(float));
}

PixelTables::Listed PixelTables::list(const PixelLister& lister, Range pixels,
                                      void* scratch) const {
  const PhaseGrid& grid = lister.grid;
  const CorrelationAxis& along = lister.correlation.along(x_axis);
  const Index joined = joins_ ? std::max<Index>(grid.phases[x_axis].taps, 1) : 1;
  const float** const inputs = inputs_.in(scratch).as<const float*>();
  const std::span outputs(outputs_.in(scratch).as<float*>(), pixels.count);
  auto* room = copies_.in(scratch).as<float>();
  for (Index done = 0, gathered = 0; done < pixels.count;) {
    const Coordinates place = grid.place_of(pixels.first + done);
    const Index count = std::min(pixels.count - done, grid.results[x_axis] - place[x_axis]);
    lister.list_outputs(place, outputs.subspan(done, count));
    const Index first = grid.phases[x_axis].start + place[x_axis] * along.image_step;
    const float** table = inputs + done;
    if (patches_) {
      patches_->gather(lister, place, {table, std::size_t(count)}, gathered, scratch);
      done += count;
      continue;
    }
    for (Index z = 0; z < grid.phases[z_axis].taps; ++z) {
      for (Index y = 0; y < grid.phases[y_axis].taps; ++y) {
        const float* const row = lister.image_row(place, z, y);
        for (Index x = 0; x < grid.phases[x_axis].taps; x += joined, table += most_pixels_) {
          const std::span own(table, count);
          if (joined > 1) {
            list_joined(lister, row, first, own, room);
          } else {
            lister.list_inputs(row, first + x * along.tap_step, along.image_step, own);
          }
        }
      }
    }
    done += count;
  }
  if (patches_)
    return {{inputs, most_pixels_, 1, {0, std::ssize(patches_->offsets())}, zeros()}, outputs};
  const Range channels{0, joined * lister.parties.image.size[channel_axis]};
  return {{inputs, most_pixels_, grid.taps / joined, channels, zeros()}, outputs};
}

std::span<float*> PixelTables::keep_visible(Index tap, std::span<float* const> outputs,
                                            void* scratch) const {
  const float** const inputs = inputs_.in(scratch).as<const float*>() + tap * most_pixels_;
  float** const kept = visible_outputs_.in(scratch).as<float*>();
  std::size_t count = 0;
  for (std::size_t at = 0; at < outputs.size(); ++at) {
    const float* const input = inputs[at];
    inputs[count] = input;
    kept[count] = outputs[at];
    count += input == zeros() ? 0 : 1;
  }
  return {kept, count};
}

const float* PixelTables::gather_bias(const PixelLister& lister, Range channels,
                                      void* scratch) const {
  if (!lister.parties.bias) return nullptr;
  const Volume& given = *lister.parties.bias;
  const float* const from = given.data.as<float>() + lister.group * given.stride[group_axis];
  if (given.stride[channel_axis] == 1) return from;
  auto* const bias = bias_.in(scratch).as<float>();
  for (Index at = channels.first; at < channels.first + channels.count; ++at)
    bias[at] = from[at * given.stride[channel_axis]];
  return bias;
}

}  // namespace faltung::cpu
