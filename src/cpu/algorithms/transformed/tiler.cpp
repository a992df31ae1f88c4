#include "cpu/algorithms/transformed/tiler.hpp"

#include <cmath>

#include "cpu/kernels/roots.hpp"
#include "cpu/tiling/costs.hpp"
#include "problem/accuracy.hpp"

namespace faltung::cpu {
namespace {

constexpr std::array transformed_axes{y_axis, x_axis};
// Below this, a stride reaches enough sets of the cache as it is.
constexpr Index least_spread_elements = 64;

Index spread(Index elements, Index element_bytes) {
  if (elements < least_spread_elements) return elements;
  return pitch_bytes(elements * element_bytes) / element_bytes;
}

template <class Real>
std::vector<std::byte> roots_as_bytes(Index size) {
  const std::vector<Real> roots = list_roots<Real>(size);
  const std::span bytes = std::as_bytes(std::span(roots));
  return {bytes.begin(), bytes.end()};
}

}  // namespace

// Measured on random data. The values at 0 and infinity come from one point each, and fare worst.
double Transform::gain(int axis, Index position, Index length) const {
  const Index size = sizes[axis];
  if (size == 1) return 1;
  // The error of a short burst stays near it, where that of noise spreads over the tile.
  if (is_fourier)
    return 2 * std::pow(double(size) / double(std::max<Index>(size - length, 1)), 0.25);
  if (size == 4) return 1.4;
  if (position > 0 && (size == 5 || position < length - 1)) return 1.6;
  return length == size - 2 ? 2.9 : 2.6;
}

bool is_narrow(const Correlation& correlation, Lanes lanes) {
  return correlation.pass != Pass::backward_filter &&
         (lanes == Lanes::groups || correlation.shapes.image.size[channel_axis] < 8);
}

double tone_error(const Correlation& correlation) {
  Coordinates taps = correlation.shapes.filter.size;
  taps[outer_axis] = taps[channel_axis];
  return faltung::tone_error(std::sqrt(pixels_in(taps)));
}

std::string refusal_to_transform(const Problem& problem) {
  if (!problem.options().math.allow_transforms) return "transforms are not allowed";
  if (std::ranges::max(problem.options().stride) > 1) return "the stride is not 1";
  return "";
}

Spectrum::Spectrum(Pointer data, Index rows, Index row_elements)
    : data(data),
      row_stride(spread(row_elements, data.element_bytes)),
      point_stride(spread(rows * row_stride, data.element_bytes)) {}

double Spectrum::most_elements(double rows, double row_elements) {
  const auto most_spread = [](double elements) {
    return elements < least_spread_elements ? elements : elements + 32;
  };
  return most_spread(rows * most_spread(row_elements));
}

Tiler::Tiler(const TransformRecipe& recipe) : TransformRecipe(recipe) {
  for (int at = 0; at < 2; ++at) {
    const Axis axis = transformed_axes[at];
    CorrelationAxis& along = correlation.axes[axis - z_axis];
    if (along.phases[0].taps == 1) along.tap_step = 1;
    const Index results = correlation.shapes.result.size[axis];
    lattices_[at] = std::min(along.tap_step, results);
    tiles_[at] = ceil_div(ceil_div(results, along.tap_step), transform.results[at]);
  }
}

Index Tiler::tile_count() const {
  const Coordinates& size = correlation.shapes.result.size;
  return size[outer_axis] * size[z_axis] * lattices_[0] * tiles_[0] * lattices_[1] * tiles_[1];
}

Index Tiler::row_elements(Index channels) const {
  return round_up(channels * tools.bundle(), tools.vector());
}

// A Fourier tile may be longer than what its results need, or shorter if both ends are padding.
Index Tiler::image_length(int axis) const {
  const Index taps = correlation.shapes.filter.size[transformed_axes[axis]];
  return std::min(transform.sizes[axis], transform.results[axis] + taps - 1);
}

double Tiler::rounding_error(Index chain) const {
  const double unit = tools.real_bytes == sizeof(double) ? 0x1p-53 : 0x1p-24;
  return unit * std::sqrt(1.4 + 0.085 * double(chain));
}

double Tiler::coherent_error(Index chain) const {
  const double unit = tools.real_bytes == sizeof(double) ? 0x1p-53 : 0x1p-24;
  return unit * (4 + 0.33 * double(chain));
}

Coordinates Tiler::usual_run(Index tiles, Index channels) const {
  return {1,
          1,
          transform.results[0],
          std::min(tiles, tiles_[1]) * transform.results[1],
          tools.bundle(),
          row_elements(channels) / tools.bundle()};
}

double Tiler::cycles_for_image(Index tiles, Index channels) const {
  const Coordinates run = image_window({.count = usual_run(tiles, channels)}, 0).count;
  return double(tiles) *
         (double(row_elements(channels)) / double(tools.vector()) * transform.cycles +
          cycles_to_move(correlation.shapes.image, run) / double(std::min(tiles, tiles_[1])));
}

double Tiler::cycles_for_result(Index tiles, Index channels) const {
  const Coordinates run = usual_run(tiles, channels);
  return double(tiles) *
         (double(row_elements(channels)) / double(tools.vector()) * transform.cycles +
          cycles_to_move(correlation.shapes.result, run) / double(std::min(tiles, tiles_[1])));
}

void Tiler::reserve(Ledger& own, Index tiles, Index channels) {
  const Coordinates run = image_window({.count = usual_run(tiles, channels)}, 0).count;
  const double elements = tile_elements(run, image_arrangement(tools.lanes));
  tile_ = own.reserve(elements, tools.real_bytes);
  finishing_room_ = own.reserve(2 * elements, tools.real_bytes);
  if (!transform.is_fourier) return;
  const auto [height, width] = transform.sizes;
  transform_room_ = own.reserve(double(height * (width + 2) * tools.vector()), tools.real_bytes);
  const auto list =
      tools.real_bytes == sizeof(double) ? roots_as_bytes<double> : roots_as_bytes<float>;
  roots_ = {list(height), list(width)};
}

template <class Visit>
void Tiler::for_each_run(const Batch& batch, const Visit& visit) const {
  Window results{.count = usual_run(1, batch.channels)};
  results.first[group_axis] = batch.bundle * tools.bundle();
  results.first[channel_axis] = batch.first_channel;
  for (Index row = 0; row < batch.tiles;) {
    Index number = batch.first_tile + row;
    const Index length = std::min(batch.tiles - row, tiles_[1] - number % tiles_[1]);
    for (const int at : {1, 0}) {
      const Axis axis = transformed_axes[at];
      results.step[axis] = correlation.along(axis).tap_step;
      results.first[axis] = number % tiles_[at] * transform.results[at] * results.step[axis] +
                            number / tiles_[at] % lattices_[at];
      number /= tiles_[at] * lattices_[at];
    }
    results.first[z_axis] = number % correlation.shapes.result.size[z_axis];
    results.first[outer_axis] = number / correlation.shapes.result.size[z_axis];
    results.count[x_axis] = length * transform.results[1];
    visit(results, length, row);
    row += length;
  }
}

Window Tiler::results_of(const Batch& batch, Index row) const {
  Batch one = batch;
  one.first_tile += row;
  one.tiles = 1;
  Window inside;
  for_each_run(one, [&](const Window& results, Index, Index) { inside = results; });
  for (const Axis axis : transformed_axes) {
    const Index left = correlation.shapes.result.size[axis] - inside.first[axis];
    inside.count[axis] =
        std::clamp<Index>(ceil_div(left, inside.step[axis]), 0, inside.count[axis]);
  }
  return inside;
}

Window Tiler::image_under(Window results, Index depth_tap) const {
  for (const Axis axis : spatial_axes)
    results.first[axis] += correlation.along(axis).phases[0].start;
  results.first[z_axis] += depth_tap * correlation.along(z_axis).tap_step;
  for (const Axis axis : transformed_axes)
    results.count[axis] += correlation.shapes.filter.size[axis] - 1;
  return results;
}

Window Tiler::image_window(const Window& results, Index depth_tap) const {
  Window window = image_under(results, depth_tap);
  for (int at = 0; at < 2; ++at) {
    const Axis axis = transformed_axes[at];
    window.count[axis] = results.count[axis] + image_length(at) - transform.results[at];
  }
  return window;
}

Window Tiler::filter_window(const Batch& inputs, Index depth_tap, Range results) const {
  Window window{
      .first = {results.first, 0, 0, 0, inputs.bundle * tools.bundle(), inputs.first_channel},
      .count = {results.count, 1, 1, 1, tools.bundle(), inputs.channels}};
  for (const Axis axis : spatial_axes) {
    const CorrelationAxis& along = correlation.along(axis);
    window.first[axis] = along.phases[0].first_tap;
    window.count[axis] = axis == z_axis ? 1 : along.phases[0].taps;
    window.step[axis] = along.filter_step;
  }
  window.first[z_axis] += depth_tap * window.step[z_axis];
  return window;
}

void Tiler::visit_tiles(Volume run, Index tiles, Index row, const TileVisitor& visit) const {
  run.size[x_axis] -= (tiles - 1) * transform.results[1];
  for (Index tile = 0; tile < tiles; ++tile) {
    visit(run, row + tile);
    run.data = run.data + transform.results[1] * run.stride[x_axis];
  }
}

TransformJob Tiler::job_for(const Volume& tile, const Spectrum& spectrum, void* scratch) const {
  const auto roots = [&](int axis) { return Volume{}.at(roots_[axis].data()).data; };
  return {.sizes = transform.sizes,
          .lengths = {tile.size[y_axis], tile.size[x_axis]},
          .space = tile.data,
          .strides = {tile.stride[y_axis], tile.stride[x_axis]},
          .spectrum = spectrum.data,
          .point_stride = spectrum.point_stride,
          .vectors = {},
          .roots = {roots(0), roots(1)},
          .scratch = transform_room_.in(scratch)};
}

TransformJob Tiler::job_for_run(const Volume& tile, Index tiles, const Spectrum& spectrum,
                                Index row, void* scratch) const {
  const Index together = tools.channels_per_vector();
  TransformJob job = job_for(tile, spectrum, scratch);
  job.lengths = transform.results;
  job.spectrum = spectrum.data + row * spectrum.row_stride;
  job.vectors = {
      {{tiles, transform.results[1] * tile.stride[x_axis], spectrum.row_stride},
       {tile.size[channel_axis] / together, together * tile.stride[channel_axis], tools.vector()}}};
  return job;
}

void Tiler::transform_image(const Volume& image, const Batch& batch, Index depth_tap,
                            const Spectrum& spectrum, const TileVisitor& visit,
                            void* scratch) const {
  for_each_run(batch, [&](const Window& results, Index tiles, Index row) {
    const Window window = image_window(results, depth_tap);
    const Volume tile =
        tools.packer.fetch(image, window, image_arrangement(tools.lanes), tile_.in(scratch));
    TransformJob job = job_for_run(tile, tiles, spectrum, row, scratch);
    job.lengths = {image_length(0), image_length(1)};
    transform.kernels.image(job);
    visit_tiles(tile, tiles, row, visit);
  });
}

void Tiler::transform_result(const Volume& result, const Batch& batch, const Spectrum& spectrum,
                             const TileVisitor& visit, void* scratch) const {
  for_each_run(batch, [&](const Window& window, Index tiles, Index row) {
    const Volume tile =
        tools.packer.fetch(result, window, image_arrangement(tools.lanes), tile_.in(scratch));
    transform.kernels.filter(job_for_run(tile, tiles, spectrum, row, scratch));
    visit_tiles(tile, tiles, row, visit);
  });
}

void Tiler::deliver_result(const Spectrum& spectrum, const Batch& batch,
                           const Destination& destination, const TileVisitor& visit,
                           void* scratch) const {
  const Arrangement arrangement = image_arrangement(tools.lanes);
  for_each_run(batch, [&](const Window& window, Index tiles, Index row) {
    if (destination.old) {
      const Volume old =
          tools.packer.load(destination.tensor, window, arrangement, tile_.in(scratch));
      tools.packer.deliver(old, arrangement, {*destination.old, std::nullopt, {}}, window, {});
    }
    const Volume sums =
        tools.packer.place_for_sums(destination, window, arrangement, tile_.in(scratch));
    transform.kernels.inverse(job_for_run(sums, tiles, spectrum, row, scratch));
    visit_tiles(sums, tiles, row, visit);
    tools.packer.deliver(sums, arrangement, destination, window, finishing_room_.in(scratch));
  });
}

void Tiler::transform_taps(TransformKernels::Kernel kernel, const Volume& taps,
                           const Spectrum& spectrum, void* scratch) const {
  const Index together = tools.channels_per_vector();
  TransformJob job = job_for(taps, spectrum, scratch);
  job.vectors = {
      {{taps.size[channel_axis], taps.stride[channel_axis], spectrum.row_stride},
       {taps.size[outer_axis] / together, together * taps.stride[outer_axis], tools.vector()}}};
  kernel(job);
}

}  // namespace faltung::cpu
