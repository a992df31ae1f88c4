// The shape, the steps and the epilogue of a register tile of indirect.hpp's kernels. Highway
// includes this once for each target.
#if defined(FALTUNG_INDIRECT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FALTUNG_INDIRECT_INL
#undef FALTUNG_INDIRECT_INL
#else
#define FALTUNG_INDIRECT_INL
#endif

#include <hwy/highway.h>

#include <bit>

#include "cpu/kernels/activation-inl.hpp"
#include "cpu/kernels/indirect.hpp"
#include "cpu/kernels/lanes-inl.hpp"
#include "problem/checked.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE::indirect {

/// For 16 registers or for 32. The emulated target has the latter, so that any machine tests both.
inline constexpr int strip_vectors =
    HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3&& HWY_TARGET <= HWY_SSSE3 ? 2 : 4;
inline constexpr int most_vectors = std::max(strip_vectors, 3);
inline constexpr int most_rows = 6;
inline constexpr Index line_floats = line_bytes / sizeof(float);

constexpr int rows_beside(int vectors) { return std::min(most_rows, 6 * strip_vectors / vectors); }

/// Tiles differ by one row at most, since a few rows alone would wait on their own sums.
struct Tiling {
  Tiling(Index pixels, int vectors)
      : tiles(ceil_div(static_cast<int>(pixels), rows_beside(vectors))),
        rows(static_cast<int>(pixels) / tiles),
        taller{0, (pixels - Index{rows} * tiles) * (rows + 1)},
        others{taller.count, pixels - taller.count} {}

  int tiles;
  /// Of the others.
  int rows;
  Range taller;
  Range others;
};

/// Over that many steps, at a line for each at most. With nothing to ask for, it stays at `cached`.
inline Lookahead spread(NextBytes next, Index steps, const float* cached) {
  if (next.count == 0 || steps == 0) return {std::bit_cast<std::uintptr_t>(cached), 0};
  const auto turns = static_cast<int>(steps);
  const auto bytes = static_cast<int>(std::min(next.count, line_bytes * turns));
  return {next.address, std::uintptr_t(ceil_div(bytes, turns))};
}

/// In bf16, an address in a table or of a bias that is not wide is that of such elements.
template <class Element, class Float>
HWY_INLINE auto* elements_of(Float* address) {
  return reinterpret_cast<std::conditional_t<std::is_const_v<Float>, const Element, Element>*>(
      address);
}

/// GCC would otherwise load it again for each use.
HWY_INLINE Vector in_register(Vector values) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
  asm("" : "+v"(values.raw));
#endif
  return values;
}

template <int Rows>
HWY_INLINE bool are_zeros(const float* const (&rows)[Rows], const float* zeros) {
  if (rows[0] != zeros) return false;
  bool are = true;
#pragma GCC unroll 8
  for (int row = 1; row < Rows; ++row) are &= rows[row] == zeros;
  return are;
}

/// `sums` has the vectors of one pixel after those of another, here and below.
template <int Rows, int Vectors, class Element = float>
HWY_INLINE void begin_tile(Vector (&sums)[Rows * Vectors], float* const* results, Index channel) {
#pragma GCC unroll 32
  for (int at = 0; at < Rows * Vectors; ++at) {
    sums[at] = hn::Zero(Floats());
    if (at % Vectors * lanes * sizeof(Element) % line_bytes == 0)
      prefetch_to_write(elements_of<Element>(results[at / Vectors]) + channel +
                        at % Vectors * lanes);
  }
}

template <int Rows, int Vectors>
HWY_INLINE void add_channel(const float* const (&pixels)[Rows], Index channel, const float* filter,
                            Vector (&sums)[Rows * Vectors]) {
  Vector strip[Vectors];
#pragma GCC unroll 32
  for (int at = 0; at < Rows * Vectors; ++at) {
    if (at < Vectors) strip[at] = AllLanes::load(filter + at * lanes);
    const Vector pixel = hn::Set(Floats(), pixels[at / Vectors][channel]);
    sums[at] = hn::MulAdd(pixel, strip[at % Vectors], sums[at]);
  }
}

template <class Element>
HWY_INLINE const Element* old_of(const IndirectOutput& output, const Element* result) {
  return std::bit_cast<const Element*>(std::bit_cast<std::uintptr_t>(result) + output.to_old);
}

/// `last` is for each pixel's last vector. They start `skipped` channels after the output's first.
template <int Rows, int Vectors, class Element = float, class Last>
HWY_INLINE void store_tile(Vector (&sums)[Rows * Vectors], const IndirectOutput& output,
                           float* const* pixels, Index skipped, const Last last) {
  const Floats tag;
  const auto load = [&](const auto* first, int column) HWY_ATTR {
    const auto* const from = first + column * lanes;
    return column + 1 < Vectors ? AllLanes::load(from) : last.load(from);
  };
  const Index channel = output.first_channel + skipped;
  const Vector alpha = hn::Set(tag, float(output.epilogue.alpha));
#pragma GCC unroll 4
  for (int column = 0; column < Vectors; ++column) {
    Vector bias = hn::Zero(tag);
    if (std::is_same_v<Element, BFloat16> && output.has_wide_bias) {
      bias = load(output.bias + skipped, column);
    } else if (output.bias != nullptr) {
      bias = load(elements_of<Element>(output.bias) + skipped, column);
    }
    Vector gain = alpha;
    if (std::is_same_v<Element, BFloat16> && output.scale != nullptr)
      gain = hn::Mul(alpha, load(output.scale + skipped, column));
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row)
      sums[row * Vectors + column] = hn::MulAdd(gain, sums[row * Vectors + column], bias);
  }
  if (output.epilogue.beta != 0) {
    const Vector beta = hn::Set(tag, float(output.epilogue.beta));
#pragma GCC unroll 32
    for (int at = 0; at < Rows * Vectors; ++at) {
      const Element* const old =
          old_of(output, elements_of<Element>(pixels[at / Vectors]) + channel);
      sums[at] = hn::MulAdd(beta, load(old, at % Vectors), sums[at]);
    }
  }
  apply_short_activation(tag, output.epilogue.activation, sums);
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    Element* const to = elements_of<Element>(pixels[row]) + channel;
#pragma GCC unroll 4
    for (int column = 0; column + 1 < Vectors; ++column)
      AllLanes::store(sums[row * Vectors + column], to + column * lanes);
    last.store(sums[row * Vectors + Vectors - 1], to + (Vectors - 1) * lanes);
  }
}

}  // namespace faltung::cpu::HWY_NAMESPACE::indirect
HWY_AFTER_NAMESPACE();

#endif
