#include "cpu/kernels/pairs.hpp"

#include <algorithm>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/pairs.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

#include "cpu/kernels/indirect-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace indirect {
namespace {

// The pair is aligned just as a bf16 is.
HWY_INLINE Vector broadcast_pair(const float* pair) {
  float bits = 0;
  std::memcpy(&bits, static_cast<const void*>(pair), sizeof(bits));
  return hn::Set(Floats(), bits);
}

template <bool Second>
HWY_INLINE Vector half_of(Vector pairs) {
  const hn::RebindToUnsigned<Floats> words;
  const auto bits = hn::BitCast(words, pairs);
  return hn::BitCast(Floats(),
                     Second ? hn::And(bits, hn::Set(words, 0xffff0000)) : hn::ShiftLeft<16>(bits));
}

template <bool Second, int Rows, int Vectors>
HWY_INLINE void add_half(const float* const (&pixels)[Rows], Index pair, const float* filter,
                         Vector (&sums)[Rows * Vectors]) {
  Vector strip[Vectors];
#pragma GCC unroll 32
  for (int at = 0; at < Rows * Vectors; ++at) {
    if (at < Vectors) strip[at] = half_of<Second>(AllLanes::load(filter + at * lanes));
    const Vector pixel = half_of<Second>(broadcast_pair(pixels[at / Vectors] + pair));
    sums[at] = hn::MulAdd(pixel, strip[at % Vectors], sums[at]);
  }
}

template <bool Native, int Rows, int Vectors>
HWY_INLINE void add_pair(const float* const (&pixels)[Rows], Index pair, const float* filter,
                         Vector (&sums)[Rows * Vectors]) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (Native) {
    Vector strip[Vectors];
#pragma GCC unroll 32
    for (int at = 0; at < Rows * Vectors; ++at) {
      if (at < Vectors) strip[at] = AllLanes::load(filter + at * lanes);
      const Vector pixel = broadcast_pair(pixels[at / Vectors] + pair);
      asm("vdpbf16ps %2, %1, %0"
          : "+v"(sums[at].raw)
          : "v"(pixel.raw), "v"(strip[at % Vectors].raw));
    }
    return;
  }
#endif
  // In the instruction's order.
  add_half<true, Rows, Vectors>(pixels, pair, filter, sums);
  add_half<false, Rows, Vectors>(pixels, pair, filter, sums);
}

template <bool Native, int Rows, int Vectors>
HWY_INLINE void sum_pairs(const IndirectProduct& job, Index pixel, Lookahead& ahead) {
  constexpr Index width = Vectors * lanes;
  const IndirectInput& input = job.input;
  const Index pairs = input.channels.count;
  float* const* const outputs = &job.output.pixels[pixel];
  Vector sums[Rows * Vectors];
  begin_tile<Rows, Vectors, BFloat16>(sums, outputs, job.output.first_channel);
  // A strip of one vector would wait on its own sums, so every other pair goes into a second set.
  Vector others[Rows * Vectors];
#pragma GCC unroll 32
  for (Vector& sum : others) sum = hn::Zero(Floats());
  const float* filter = job.filter;
  for (Index tap = 0; tap < input.taps; ++tap) {
    const float* rows[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) rows[row] = input.table[tap * input.pitch + pixel + row];
    if (are_zeros(rows, input.zeros)) {
      filter += pairs * width;
      continue;
    }
    Index pair = 0;
    for (; Vectors == 1 && pair + 1 < pairs; pair += 2, filter += 2 * width) {
      ahead.advance();
      add_pair<Native, Rows, Vectors>(rows, pair, filter, sums);
      add_pair<Native, Rows, Vectors>(rows, pair + 1, filter + width, others);
    }
    for (; pair < pairs; ++pair, filter += width) {
      ahead.advance();
      add_pair<Native, Rows, Vectors>(rows, pair, filter, sums);
    }
  }
  if constexpr (Vectors == 1) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) sums[row] = hn::Add(sums[row], others[row]);
  }
  store_tile<Rows, Vectors, BFloat16>(sums, job.output, outputs, 0,
                                      FirstLanes(job.output.channels - (Vectors - 1) * lanes));
}

// `pixels` are a multiple of the rows.
template <bool Native, int Rows, int Vectors>
void sum_tiles(const IndirectProduct& given, Range pixels, Lookahead& given_ahead) {
  // Copies, which no store can change.
  const IndirectProduct job = given;
  Lookahead ahead = given_ahead;
  for (Index pixel = pixels.first; pixel < pixels.first + pixels.count; pixel += Rows)
    sum_pairs<Native, Rows, Vectors>(job, pixel, ahead);
  given_ahead = ahead;
}

template <int... Shapes>
constexpr auto native_table(std::integer_sequence<int, Shapes...> /*shapes*/) {
  return std::array{sum_tiles<true, Shapes % most_rows + 1, Shapes / most_rows + 1>...};
}

// Of each width, the kernels of one row and of the most. More would take long to compile.
template <int... Widths>
constexpr auto emulated_table(std::integer_sequence<int, Widths...> /*widths*/) {
  return std::array{std::pair(&sum_tiles<false, 1, Widths + 1>,
                              &sum_tiles<false, rows_beside(Widths + 1), Widths + 1>)...};
}

Lookahead spread_over(const IndirectProduct& job, Index tiles) {
  return spread(job.next, job.input.taps * job.input.channels.count * tiles, job.filter);
}

void multiply_emulated(const IndirectProduct& job) {
  static constexpr auto kernels = emulated_table(std::make_integer_sequence<int, most_vectors>());
  const Index vectors = ceil_div(job.output.channels, lanes);
  const Index rows = rows_beside(static_cast<int>(vectors));
  const Index pixels = std::ssize(job.output.pixels);
  const Index left = pixels % rows;
  Lookahead ahead = spread_over(job, pixels / rows + left);
  const auto [of_one, of_most] = kernels[vectors - 1];
  of_most(job, {0, pixels - left}, ahead);
  of_one(job, {pixels - left, left}, ahead);
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
void multiply_natively(const IndirectProduct& job) {
  static constexpr auto kernels =
      native_table(std::make_integer_sequence<int, most_rows * most_vectors>());
  const Index vectors = ceil_div(job.output.channels, lanes);
  const auto* const by_rows = &kernels[(vectors - 1) * most_rows];
  const Tiling tiling(std::ssize(job.output.pixels), static_cast<int>(vectors));
  Lookahead ahead = spread_over(job, tiling.tiles);
  if (tiling.taller.count > 0) by_rows[tiling.rows](job, tiling.taller, ahead);
  by_rows[tiling.rows - 1](job, tiling.others, ahead);
}
#endif

// With zeros in the other lanes. It touches no memory after them.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_first(Tag tag, const std::uint16_t* from, Index count) {
  if constexpr (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)
    return hn::MaskedLoad(hn::FirstN(tag, count), tag, from);
  std::uint16_t room[lanes_of<Tag>] = {};
  std::memcpy(room, from, count * sizeof(*from));
  return hn::LoadU(tag, room);
}

int least_exponent(const IndirectInput& input, Index pixels) {
  const hn::ScalableTag<std::uint16_t> tag;
  constexpr Index width = lanes_of<decltype(tag)>;
  // Without the sign, and less 1, so that a zero is the largest.
  const auto lower = [&](auto least, auto bits) HWY_ATTR {
    return hn::Min(least, hn::Sub(hn::Add(bits, bits), hn::Set(tag, 1)));
  };
  auto least = hn::Set(tag, 0xffff);
  // Pixels that adjoin or overlap in memory are read as one run.
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  const auto read_run = [&]() HWY_ATTR __attribute__((always_inline)) {
    const auto* const from = std::bit_cast<const std::uint16_t*>(begin);
    const auto count = static_cast<Index>((end - begin) / sizeof(*from));
    Index done = 0;
    for (; done + width <= count; done += width) least = lower(least, hn::LoadU(tag, from + done));
    if (done < count) least = lower(least, load_first(tag, from + done, count - done));
  };
  const std::uintptr_t bytes = input.channels.count * sizeof(float);
  for (Index tap = 0; tap < input.taps; ++tap) {
    for (const float* const pixel : std::span(input.table + tap * input.pitch, pixels)) {
      const auto address = std::bit_cast<std::uintptr_t>(pixel);
      if (address - begin > end - begin) {
        read_run();
        begin = end = address;
      }
      end = std::max(end, address + bytes);
    }
  }
  read_run();
  std::uint16_t room[width];
  hn::StoreU(least, tag, room);
  return (std::ranges::min(room) + 1) >> 8;
}

}  // namespace
}  // namespace indirect

PairKernels describe_pairs() {
  PairKernels kernels{indirect::multiply_emulated, nullptr, indirect::least_exponent};
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if (indirect::has_bf16_instructions()) kernels.multiply_natively = indirect::multiply_natively;
#endif
  return kernels;
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_pairs);

PairKernels pair_kernels() { return HWY_DYNAMIC_DISPATCH(describe_pairs)(); }

}  // namespace faltung::cpu
#endif
