#include "cpu/kernels/indirect.hpp"

#include <optional>
#include <utility>

#include "problem/checked.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/indirect.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

#include "cpu/kernels/indirect-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace indirect {
namespace {

// So few sums would wait on themselves, so every other channel goes into a second set.
constexpr bool has_two_sets(Index sums) { return sums <= 6; }

template <int Rows, int Vectors>
HWY_INLINE void multiply_tile(const IndirectProduct& job, Index pixel, Lookahead& ahead) {
  const IndirectInput& input = job.input;
  float* const* const outputs = &job.output.pixels[pixel];
  Vector sums[Rows * Vectors];
  begin_tile<Rows, Vectors>(sums, outputs, job.output.first_channel);
  Vector others[Rows * Vectors];
#pragma GCC unroll 32
  for (Vector& sum : others) sum = hn::Zero(Floats());
  constexpr Index width = Vectors * lanes;
  const float* filter = job.filter;
  const Index end = input.channels.first + input.channels.count;
  for (Index tap = 0; tap < input.taps; ++tap) {
    const float* rows[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) rows[row] = input.table[tap * input.pitch + pixel + row];
    if (are_zeros(rows, input.zeros)) {
      filter += input.channels.count * width;
      continue;
    }
    Index channel = input.channels.first;
    if constexpr (has_two_sets(Index{Rows} * Vectors)) {
      for (; channel + 1 < end; channel += 2, filter += 2 * width) {
        ahead.advance();
        add_channel<Rows, Vectors>(rows, channel, filter, sums);
        add_channel<Rows, Vectors>(rows, channel + 1, filter + width, others);
      }
      if (channel == end) continue;
      add_channel<Rows, Vectors>(rows, channel, filter, sums);
      filter += width;
    } else {
#pragma GCC unroll 2
      for (; channel < end; ++channel, filter += width) {
        ahead.advance();
        add_channel<Rows, Vectors>(rows, channel, filter, sums);
      }
    }
  }
  if constexpr (has_two_sets(Index{Rows} * Vectors)) {
#pragma GCC unroll 8
    for (int at = 0; at < Rows * Vectors; ++at) sums[at] = hn::Add(sums[at], others[at]);
  }
  store_tile<Rows, Vectors>(sums, job.output, outputs, 0,
                            FirstLanes(job.output.channels - (Vectors - 1) * lanes));
}

// `pixels` are a multiple of the rows.
template <int Rows, int Vectors>
void multiply_tiles(const IndirectProduct& job, Range pixels, Lookahead& ahead) {
  Lookahead own = ahead;
  for (Index pixel = pixels.first; pixel < pixels.first + pixels.count; pixel += Rows)
    multiply_tile<Rows, Vectors>(job, pixel, own);
  ahead = own;
}

using TileKernel = decltype(&multiply_tiles<1, 1>);

template <int Rows, int Vectors>
constexpr TileKernel tile_kernel() {
  if constexpr (Rows > rows_beside(Vectors)) {
    return nullptr;
  } else {
    return multiply_tiles<Rows, Vectors>;
  }
}

template <int... Shapes>
constexpr auto tile_table(std::integer_sequence<int, Shapes...> /*shapes*/) {
  return std::array{tile_kernel<Shapes % most_rows + 1, Shapes / most_rows + 1>()...};
}

void multiply(const IndirectProduct& job) {
  static constexpr auto kernels =
      tile_table(std::make_integer_sequence<int, most_rows * most_vectors>());
  const Index vectors = ceil_div(job.output.channels, lanes);
  const TileKernel* const by_rows = &kernels[(vectors - 1) * most_rows];
  const Tiling tiling(std::ssize(job.output.pixels), static_cast<int>(vectors));
  const Index steps = job.input.channels.count / (has_two_sets(tiling.rows * vectors) ? 2 : 1);
  Lookahead ahead = spread(job.next, job.input.taps * steps * tiling.tiles, job.filter);
  if (tiling.taller.count > 0) by_rows[tiling.rows](job, tiling.taller, ahead);
  by_rows[tiling.rows - 1](job, tiling.others, ahead);
}

template <class Element>
void activate_all(const IndirectOutput& output) {
  visit_activation(Floats(), output.epilogue, [&](const auto& function) HWY_ATTR {
    const Index whole = output.channels / lanes * lanes;
    const Index left = output.channels - whole;
    const Index first = output.first_channel;
    const FirstLanes rest(left);
    for (float* const pixel : output.pixels) {
      Element* const values = elements_of<Element>(pixel) + first;
#pragma GCC unroll 2
      for (Index at = 0; at < whole; at += lanes)
        AllLanes::store(function(AllLanes::load(values + at)), values + at);
      if (left > 0) rest.store(function(rest.load(values + whole)), values + whole);
    }
  });
}

constexpr int dot_rows = strip_vectors == 4 ? 6 : 4;
constexpr int most_dot_columns = strip_vectors == 4 ? 4 : 3;

// Four sums of lanes share their shuffles.
template <int Count>
HWY_INLINE void add_lanes(const Vector (&sums)[Count], float* totals) {
#if HWY_TARGET == HWY_SCALAR
  for (int at = 0; at < Count; ++at) totals[at] += hn::GetLane(sums[at]);
#else
  const Floats tag;
  const hn::Full128<float> block;
  const auto mix = [&](Vector first, Vector second) HWY_ATTR {
    return hn::Add(InterleaveLower(tag, first, second), InterleaveUpper(tag, first, second));
  };
#pragma GCC unroll 8
  for (int at = 0; at < Count; at += 4) {
    const auto sum = [&](int next) HWY_ATTR { return sums[std::min(at + next, Count - 1)]; };
    HWY_ALIGN float blocks[lanes];
    hn::Store(mix(mix(sum(0), sum(2)), mix(sum(1), sum(3))), tag, blocks);
    auto total = hn::Load(block, blocks);
#pragma GCC unroll 4
    for (int lane = 4; lane < lanes; lane += 4)
      total = hn::Add(total, hn::Load(block, blocks + lane));
    hn::StoreU(hn::Add(total, hn::LoadU(block, totals + at)), block, totals + at);
  }
#endif
}

// That it asks the cache for. A lone pixel reads each weight once, so those must keep coming.
constexpr int lines_per_step(int rows, int columns) {
  return rows == 1 ? static_cast<int>(ceil_div(columns * lanes, line_floats)) : 1;
}

// Adds one chain for each pixel and column to `totals`. Rows past the last pixel repeat it.
template <int Rows, int Columns>
HWY_INLINE void dot_tile(const IndirectInput& input, Range pixels, const float* filter,
                         Index tap_stride, Index column_stride, Lookahead& ahead, float* totals) {
  Vector sums[Rows * Columns];
#pragma GCC unroll 32
  for (Vector& sum : sums) sum = hn::Zero(Floats());
  const Index end = input.channels.first + input.channels.count;
  for (Index tap = 0; tap < input.taps; ++tap, filter += tap_stride) {
    const float* rows[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      rows[row] =
          input.table[tap * input.pitch + pixels.first + std::min<Index>(row, pixels.count - 1)];
    }
    if (are_zeros(rows, input.zeros)) continue;
    const auto add = [&](Index channel, const auto part) HWY_ATTR __attribute__((always_inline)) {
      constexpr int lines = lines_per_step(Rows, Columns);
#pragma GCC unroll 8
      for (int line = 0; line < lines; ++line) ahead.advance();
      Vector weights[Columns];
#pragma GCC unroll 4
      for (int column = 0; column < Columns; ++column)
        weights[column] = part.load(filter + column * column_stride + channel);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Vector pixel = in_register(part.load(rows[row] + channel));
#pragma GCC unroll 4
        for (int column = 0; column < Columns; ++column) {
          Vector& sum = sums[row * Columns + column];
          sum = hn::MulAdd(pixel, weights[column], sum);
        }
      }
    };
    Index channel = input.channels.first;
    for (; channel + lanes <= end; channel += lanes) add(channel, AllLanes());
    if (channel < end) add(channel, FirstLanes(end - channel));
  }
  add_lanes(sums, totals);
}

// The totals of chains are a chain too, so those of a long sum go on in f64.
template <int Count>
class EarlierChains {
 public:
  HWY_INLINE void take_if_full(float* totals) {
    if (++chains_ % (most_chain / 2) != 0) return;
    if (!sums_) sums_.emplace();
    for (double& sum : *sums_) sum += std::exchange(*totals++, 0);
  }

  HWY_INLINE void add_to(float* totals) const {
    if (!sums_) return;
    for (const double sum : *sums_) *totals++ += static_cast<float>(sum);
  }

 private:
  Index chains_ = 0;
  std::optional<std::array<double, Count>> sums_;
};

// The result channels from `first` on, of some pixels.
template <int Rows, int Columns>
void dot_columns(const IndirectDots& given, Range pixels, Index first, Lookahead& given_ahead) {
  // Copies, which no store can change.
  const auto [input, filter, column_stride, next, output] = given;
  Lookahead ahead = given_ahead;
  constexpr Index chain_channels = most_chain * lanes;
  const Index tap_stride = round_up(input.channels.count, lanes);
  const Index chain_taps = std::max<Index>(1, chain_channels / tap_stride);
  const Index end = pixels.first + pixels.count;
  for (Index pixel = pixels.first; pixel < end; pixel += Rows) {
    const Index rows = std::min<Index>(Rows, end - pixel);
    HWY_ALIGN float totals[round_up(Rows * Columns, 4)] = {};
    EarlierChains<Rows * Columns> earlier;
    for (Index tap = 0; tap < input.taps; tap += chain_taps) {
      for (Index channel = 0; channel < tap_stride; channel += chain_channels) {
        dot_tile<Rows, Columns>(
            {input.table + tap * input.pitch,
             input.pitch,
             std::min(chain_taps, input.taps - tap),
             {channel, std::min(chain_channels, input.channels.count - channel)},
             input.zeros},
            {pixel, rows}, filter + first * column_stride + tap * tap_stride, tap_stride,
            column_stride, ahead, totals);
        earlier.take_if_full(totals);
      }
    }
    earlier.add_to(totals);
    const auto alpha = static_cast<float>(output.epilogue.alpha);
    const auto beta = static_cast<float>(output.epilogue.beta);
    for (Index row = 0; row < rows; ++row) {
      float* const to = output.pixels[pixel + row] + output.first_channel + first;
      for (int column = 0; column < Columns; ++column) {
        const float bias = output.bias == nullptr ? 0 : output.bias[first + column];
        to[column] =
            alpha * totals[row * Columns + column] + bias + (beta == 0 ? 0 : beta * to[column]);
      }
    }
  }
  given_ahead = ahead;
}

// A lone pixel needs this many sums to keep the units busy.
constexpr int lone_columns = 8;
// About what main memory delivers in the time that a line takes to come.
constexpr Index least_lead_bytes = 4096;

void dot_one_pixel(const IndirectDots& job) {
  const Index channels = job.output.channels;
  const Index whole = channels / lone_columns * lone_columns;
  const Index steps = job.input.taps * ceil_div(job.input.channels.count, lanes);
  const Index row_bytes = job.result_stride * Index{sizeof(float)};
  const NextBytes next{std::bit_cast<std::uintptr_t>(job.filter) +
                           std::max(lone_columns * row_bytes, least_lead_bytes),
                       channels * row_bytes};
  Lookahead ahead = spread(
      next, steps * lines_per_step(1, lone_columns) * ceil_div<Index>(channels, lone_columns),
      job.filter);
  for (Index first = 0; first < whole; first += lone_columns)
    dot_columns<1, lone_columns>(job, {0, 1}, first, ahead);
  for (Index first = whole; first < channels; ++first) dot_columns<1, 1>(job, {0, 1}, first, ahead);
}

void dot_pixels(const IndirectDots& job) {
  static constexpr std::array kernels{dot_columns<dot_rows, 1>, dot_columns<dot_rows, 2>,
                                      dot_columns<dot_rows, 3>,
                                      dot_columns<dot_rows, most_dot_columns>};
  const Index channels = job.output.channels;
  const Index parts = ceil_div<Index>(channels, most_dot_columns);
  const Index width = ceil_div(channels, parts);
  const Index pixels = std::ssize(job.output.pixels);
  // They stay in the cache for all result channels.
  const Index together = parts == 1 ? pixels : Index{2} * dot_rows;
  const Index steps = job.input.taps * ceil_div(job.input.channels.count, lanes);
  Lookahead ahead = spread(job.next, steps * parts * ceil_div<Index>(pixels, dot_rows), job.filter);
  for (Index pixel = 0; pixel < pixels; pixel += together) {
    for (Index first = 0; first < channels; first += width) {
      kernels[std::min(width, channels - first) - 1](
          job, {pixel, std::min(together, pixels - pixel)}, first, ahead);
    }
  }
}

void dot(const IndirectDots& job) {
  job.output.pixels.size() == 1 ? dot_one_pixel(job) : dot_pixels(job);
  if (job.output.epilogue.activation != Activation::none) activate_all<float>(job.output);
}

template <class Element>
void activate_pixels(const IndirectOutput& output) {
  if (!is_short(output.epilogue.activation)) activate_all<Element>(output);
}

}  // namespace
}  // namespace indirect

IndirectKernels describe_indirect(DType dtype) {
  return {indirect::lanes, indirect::strip_vectors, indirect::multiply, indirect::dot,
          dtype == DType::bf16 ? indirect::activate_pixels<BFloat16>
                               : indirect::activate_pixels<float>};
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_indirect);

IndirectKernels indirect_kernels(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(describe_indirect)(dtype);
}

}  // namespace faltung::cpu
#endif
