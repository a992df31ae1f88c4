#include "cpu/algorithms/transformed/gradient_guard.hpp"

#include <cmath>
#include <numbers>
#include <numeric>

#include "cpu/tiling/costs.hpp"
#include "problem/accuracy.hpp"

namespace faltung::cpu {
namespace {

// Standard deviations of the error, in the magnitudes that were sampled. Those of all terms are
// mostly ten times as many.
constexpr double deviations = 3;
constexpr Index piece_pixels = 32;
constexpr Index most_dense_dilation = 16;
// After this many pieces, sampling ends if at its pace it would not clear half the rows.
constexpr Index trial_pieces = 3;
// A sum with random signs stays below this many times its usual size.
constexpr double random_peak = 5;
// Rounding errors grow with the length of a sum, so after this many pieces it moves into f64.
constexpr Index round_pieces = 128;
// Stands for each magnitude of a channel of zeros, whose weights have no error.
constexpr double ample = 1e12;

}  // namespace

struct GradientGuard::Job {
  const Parties& parties;
  const Window& block;
  /// A tile of the block, for the guard's own sums.
  Volume sums;
  /// Those in doubt. `from` is the row's number, and `to` its place in the sums.
  std::span<Offsets> rows;
  void* scratch;
};

GradientGuard::GradientGuard(const Tiler& tiler, const Coordinates& block, Index tiles,
                             Index batches, Ledger& own)
    : tiler_(tiler),
      tools_(tiler.tools),
      depth_taps_(tiler.correlation.shapes.filter.size[z_axis]),
      result_lanes_(tiler.row_elements(block[outer_axis])),
      image_lanes_(tiler.row_elements(block[channel_axis])) {
  const Parties& shapes = tiler.correlation.shapes;
  Coordinates pixels = shapes.result.size;
  pixels[group_axis] = pixels[channel_axis] = 1;
  for (const Axis axis : spatial_axes) {
    const Index dilation = tiler.correlation.along(axis).tap_step;
    if (dilation > most_dense_dilation || axis == z_axis) spacing_[axis] = dilation;
    pixels[axis] = ceil_div(pixels[axis], spacing_[axis]);
  }
  Coordinates piece = usual_tile(pixels, piece_pixels);
  piece[outer_axis] = piece[z_axis] = 1;
  for (const Axis axis : spatial_axes) {
    const Index parts = ceil_div(pixels[axis], piece[axis]);
    piece[axis] = ceil_div(pixels[axis], parts);
    pixels[axis] = parts * piece[axis] * std::min(spacing_[axis], shapes.result.size[axis]);
  }
  pieces_ = {pixels, piece, {}};
  piece_step_ = static_cast<Index>(double(pieces_.tasks()) * (std::numbers::phi - 1));
  while (std::gcd(piece_step_, pieces_.tasks()) != 1) ++piece_step_;

  const double bound = summation_bound(tiler.problem);
  const Coordinates& filter = shapes.filter.size;
  for (Index tap = 0; tap < depth_taps_ * filter[y_axis] * filter[x_axis]; ++tap) {
    tap_limits_.push_back(
        deviations * tiler.rounding_error(tiles + batches) / bound *
        tiler.transform.gain(0, tap / filter[x_axis] % filter[y_axis], filter[y_axis]) *
        tiler.transform.gain(1, tap % filter[x_axis], filter[x_axis]));
  }
  coherent_limit_ = tiler.coherent_error(tiles + batches) / bound;

  const Index real_bytes = tools_.real_bytes;
  const double rows = double(block[channel_axis]) * double(tap_limits_.size());
  const auto [image, result] = windows_of({.count = block}, 0);
  measures_ = own.reserve(double(lane_rows * std::max(result_lanes_, image_lanes_)), real_bytes);
  scales_ = own.reserve(double(result_lanes_ + image_lanes_), real_bytes);
  limits_ = own.reserve(rows, real_bytes);
  image_ = own.reserve(tile_elements(image.count, image_arrangement(tools_.lanes)), real_bytes);
  result_ = own.reserve(tile_elements(result.count, image_arrangement(tools_.lanes)), real_bytes);
  sums_ = own.reserve(rows * double(result_lanes_), real_bytes);
  totals_ = own.reserve(pieces_.tasks() > round_pieces ? rows * double(result_lanes_) : 0,
                        sizeof(double));
  rows_ = own.reserve_table(rows);
  row_table_ = own.reserve_table(rows);
  column_table_ = own.reserve_table(double(block[outer_axis]));
  step_table_ = own.reserve_table(pixels_in(piece));
}

// The squares of the tiles' energies, by which Cauchy and Schwarz bound the sum of their products.
void GradientGuard::add_energies(const Volume& tile, double scale, double* energies,
                                 void* scratch) const {
  const Pixels pixels = tools_.pixels_of(tile);
  const Pointer measures = measures_.in(scratch);
  tools_.magnitudes.measure_lanes(pixels, measures);
  const auto add = [&, lanes = pixels.vectors.count * tools_.vector()](const auto* own) {
    for (Index lane = 0; lane < lanes; ++lane) {
      const double energy = own[lane] * scale;
      energies[lane] += energy * energy + std::min(energy, std::numeric_limits<double>::min());
    }
  };
  tools_.real_bytes == sizeof(double) ? add(measures.as<double>()) : add(measures.as<float>());
}

void GradientGuard::measure_result(const Volume& tile, double* energies, void* scratch) const {
  add_energies(tile, 1, energies, scratch);
}

void GradientGuard::measure_image(const Volume& tile, Index depth_tap, double* energies,
                                  void* scratch) const {
  add_energies(tile, 1 / double(tile.size[y_axis] * tile.size[x_axis]),
               energies + result_lanes_ + depth_tap * image_lanes_, scratch);
}

// Turns the energies into sizes, whose products are those of sums with random signs. False if a
// channel of dy is out of range, which puts every row in doubt.
bool GradientGuard::set_scales(double* energies, void* scratch) const {
  for (Index at = image_lanes_; at < depth_taps_ * image_lanes_; ++at) {
    double& first = energies[result_lanes_ + at % image_lanes_];
    const double other = energies[result_lanes_ + at];
    if (std::isnan(other) || other > first) first = other;
  }
  // A transform's values outgrow its results, and must not overflow.
  const double largest = tools_.real_bytes == sizeof(double) ? 1e70 : 1e14;
  bool is_in_range = true;
  for (Index lane = 0; lane < result_lanes_ + image_lanes_; ++lane) {
    const double size = energies[lane] = std::sqrt(std::sqrt(energies[lane]));
    scales_.in(scratch).write(lane, size == 0 ? -ample : (size < largest ? 1 / size : 0));
    is_in_range &= size < largest || lane >= result_lanes_;
  }
  return is_in_range;
}

void GradientGuard::set_limits(const Volume& sums, const double* sizes, void* scratch) const {
  const Index taps = std::ssize(tap_limits_);
  const Index bundle = tools_.bundle();
  const Index width = sums.size[outer_axis] * bundle;
  const double most_limit = std::ranges::max(tap_limits_);
  const Pointer measures = measures_.in(scratch);
  for (Index channel = 0; channel < sums.size[channel_axis]; ++channel) {
    const Pointer limits = limits_.in(scratch) + channel * taps;
    for (Index tap = 0; tap < taps; ++tap) limits.write(tap, tap_limits_[tap]);
    const Pointer weights = sums.data + channel * taps * width;
    tools_.magnitudes.measure_lanes(
        {weights, {}, {taps, width}, {width / tools_.vector(), tools_.vector()}}, measures);
    const double* const image_sizes = sizes + result_lanes_ + channel * bundle;
    for (Index lane = 0; lane < width; ++lane) {
      // Terms that agree in sign leave a larger error, which reaches the other taps too.
      const double size = sizes[lane] * image_sizes[lane & (bundle - 1)];
      const double excess =
          coherent_limit_ * (measures.read(peak_row * width + lane) - random_peak * size);
      if (excess > 0 && measures.read(least_row * width + lane) < excess + most_limit * size)
        raise_limits(weights + lane, width, size, excess, limits);
    }
  }
}

void GradientGuard::raise_limits(Pointer weights, Index width, double size, double excess,
                                 Pointer limits) const {
  for (Index tap = 0; tap < std::ssize(tap_limits_); ++tap) {
    const double limit = tap_limits_[tap] + excess / size;
    if (std::abs(weights.read(tap * width)) < limit * size)
      limits.write(tap, std::max(limits.read(tap), limit));
  }
}

// Of the image and of the result.
std::pair<Window, Window> GradientGuard::windows_of(const Window& block, Index piece) const {
  Window result = pieces_.window(piece);
  result.first[group_axis] = block.first[group_axis];
  result.count[group_axis] = block.count[group_axis];
  const Parties& shapes = tiler_.correlation.shapes;
  Window image = result;
  for (const Axis axis : spatial_axes) {
    const CorrelationAxis& along = tiler_.correlation.along(axis);
    const Index size = shapes.result.size[axis];
    const Index step = image.step[axis] = result.step[axis] = spacing_[axis];
    const Index lattice = pieces_.size[axis] / std::min(step, size);
    result.first[axis] = result.first[axis] % lattice * step + result.first[axis] / lattice;
    // Zeros past the end of the result are no terms.
    result.count[axis] =
        std::clamp<Index>(ceil_div(size - result.first[axis], step), 0, result.count[axis]);
    image.first[axis] = result.first[axis] + along.phases[0].start;
    image.count[axis] += (shapes.filter.size[axis] - 1) * along.tap_step / step;
  }
  image.first[channel_axis] = block.first[channel_axis];
  image.count[channel_axis] = round_up(block.count[channel_axis], tools_.channels_per_vector());
  result.first[channel_axis] = block.first[outer_axis];
  result.count[channel_axis] = block.count[outer_axis];
  return {image, result};
}

double GradientGuard::piece_cycles(const Job& job) const {
  const auto [image, result] = windows_of(job.block, 0);
  const Parties& shapes = tiler_.correlation.shapes;
  const double columns = double(job.sums.size[outer_axis]) / double(tools_.channels_per_vector());
  return cycles_to_move(shapes.image, image.count) + cycles_to_move(shapes.result, result.count) +
         cycles_to_multiply(double(job.rows.size()), columns, pixels_in(result.count));
}

void GradientGuard::add_piece(const Job& job, Index piece, bool takes_magnitudes,
                              bool accumulates) const {
  void* const scratch = job.scratch;
  const Arrangement arrangement = image_arrangement(tools_.lanes);
  const auto windows = windows_of(job.block, piece);
  const Window& under = windows.first;
  const Volume image =
      tools_.packer.load(job.parties.image, under, arrangement, image_.in(scratch));
  const Volume result =
      tools_.packer.load(job.parties.result, windows.second, arrangement, result_.in(scratch));
  if (takes_magnitudes) {
    Pixels planes = tools_.pixels_of(image);
    planes.rows.count *= image.size[z_axis];
    tools_.magnitudes.scale_magnitudes(planes, scales_.in(scratch) + result_lanes_);
    if (result.size[z_axis] > 0)
      tools_.magnitudes.scale_magnitudes(tools_.pixels_of(result), scales_.in(scratch));
  }
  const auto over_taps = [&](Axis axis) {
    return Loop{job.sums.size[axis],
                tiler_.correlation.along(axis).tap_step / under.step[axis] * image.stride[axis],
                job.sums.stride[axis]};
  };
  const auto over_pixels = [&](Axis axis) {
    return Loop{result.size[axis], image.stride[axis], result.stride[axis]};
  };
  auto* const table = row_table_.in(scratch).as<Offsets>();
  list_offsets(table, {{job.sums.size[channel_axis], image.stride[channel_axis],
                        job.sums.stride[channel_axis]},
                       over_taps(z_axis),
                       over_taps(y_axis),
                       over_taps(x_axis)});
  for (std::size_t at = 0; at < job.rows.size(); ++at) table[at] = table[job.rows[at].from];
  const Index vector = tools_.vector();
  tools_.multiply(
      {image.data,
       result.data,
       job.sums.data,
       {table, job.rows.size()},
       list_offsets(column_table_.in(scratch).as<Offsets>(),
                    {{result.size[channel_axis] / tools_.channels_per_vector(), vector, vector}}),
       list_offsets(step_table_.in(scratch).as<Offsets>(),
                    {over_pixels(z_axis), over_pixels(y_axis), over_pixels(x_axis)}),
       accumulates});
}

void GradientGuard::sum_plainly(const Job& job, const Volume& sums) const {
  const Index width = sums.size[outer_axis] * tools_.bundle();
  auto* const totals = totals_.in(job.scratch).as<double>();
  for (Index first = 0; first < pieces_.tasks(); first += round_pieces) {
    const Index end = std::min(pieces_.tasks(), first + round_pieces);
    for (Index piece = first; piece < end; ++piece) add_piece(job, piece, false, piece > first);
    for (const Offsets row : job.rows) {
      for (Index at = row.to; at < row.to + width; ++at) {
        const double total = job.sums.data.read(at) + (first > 0 ? totals[at] : 0);
        if (end < pieces_.tasks()) totals[at] = total;
        sums.data.write(at, total);
      }
    }
  }
}

// Leaves the rows that it could not clear.
void GradientGuard::sample(Job& job, double most_cycles) const {
  const Index width = job.sums.size[outer_axis] * tools_.bundle();
  const Pointer limits = limits_.in(job.scratch);
  double spent = 0;
  for (Index done = 1, piece = 0; done <= pieces_.tasks() && !job.rows.empty(); ++done) {
    const double cycles = piece_cycles(job);
    spent += cycles;
    if (spent > most_cycles && done > 1) return;
    piece = (piece + piece_step_) % pieces_.tasks();
    add_piece(job, piece, true, done > 1);
    job.rows =
        job.rows.first(tools_.magnitudes.keep_short_rows(job.rows, job.sums.data, width, limits));
    if (done != trial_pieces) continue;
    const auto is_on_course = [&](const Offsets& row) {
      double total = 0;
      for (Index at = row.to; at < row.to + width; ++at) total += job.sums.data.read(at);
      return total / double(width) * most_cycles >= limits.read(row.from) * spent;
    };
    const auto hopeless = std::ssize(job.rows) - std::ranges::count_if(job.rows, is_on_course);
    if (2 * hopeless > job.sums.size[channel_axis] * std::ssize(tap_limits_)) return;
  }
}

bool GradientGuard::mend(const Parties& parties, const Window& block, const Volume& sums,
                         double* energies, double most_cycles, bool must, void* scratch) const {
  const Index width = sums.size[outer_axis] * tools_.bundle();
  const Index rows = sums.size[channel_axis] * std::ssize(tap_limits_);
  auto* const table = rows_.in(scratch).as<Offsets>();
  list_offsets(table, {{rows, 1, width}});
  Job job{
      parties, block, {sums_.in(scratch), sums.size, sums.stride}, {table, table + rows}, scratch};
  if (set_scales(energies, scratch)) {
    set_limits(sums, energies, scratch);
    sample(job, most_cycles);
  }
  if (job.rows.empty()) return true;
  if (!must && double(pieces_.tasks()) * piece_cycles(job) > most_cycles) return false;
  sum_plainly(job, sums);
  return true;
}

}  // namespace faltung::cpu
