// The epilogue of a register tile of indirect.hpp's kernels. Highway includes this once for each
// target.
#if defined(FALTUNG_INDIRECT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FALTUNG_INDIRECT_INL
#undef FALTUNG_INDIRECT_INL
#else
#define FALTUNG_INDIRECT_INL
#endif

#include <hwy/highway.h>

#include <bit>
#include <cstring>

#include "cpu/kernels/activation-inl.hpp"
#include "cpu/kernels/indirect.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE::indirect {

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

inline constexpr auto lanes = static_cast<Index>(hn::MaxLanes(Floats()));

struct AllLanes {
  static HWY_INLINE Vector load(const float* from) { return hn::LoadU(Floats(), from); }
  static HWY_INLINE void store(Vector values, float* to) { hn::StoreU(values, Floats(), to); }
};

/// It touches no memory after them, and loads zeros there.
class FirstLanes {
 public:
  HWY_INLINE explicit FirstLanes(Index count) : count_(count) {}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  HWY_INLINE Vector load(const float* from) const {
    return hn::MaskedLoad(hn::FirstN(Floats(), count_), Floats(), from);
  }
  HWY_INLINE void store(Vector values, float* to) const {
    // Some processors take many cycles for a masked store of AVX2.
    if (HWY_TARGET == HWY_AVX2 && count_ == lanes) return AllLanes::store(values, to);
    hn::BlendedStore(values, hn::FirstN(Floats(), count_), Floats(), to);
  }
#else
  HWY_INLINE Vector load(const float* from) const {
    return count_ == lanes ? AllLanes::load(from) : load_part(from, count_);
  }
  HWY_INLINE void store(Vector values, float* to) const {
    count_ == lanes ? AllLanes::store(values, to) : store_part(values, to, count_);
  }

 private:
  static HWY_NOINLINE Vector load_part(const float* from, Index count) {
    float room[lanes] = {};
    std::memcpy(room, from, count * sizeof(float));
    return AllLanes::load(room);
  }
  static HWY_NOINLINE void store_part(Vector values, float* to, Index count) {
    float room[lanes];
    AllLanes::store(values, room);
    std::memcpy(to, room, count * sizeof(float));
  }
#endif

 private:
  Index count_;
};

/// GCC would otherwise load it again for each use.
HWY_INLINE Vector in_register(Vector values) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
  asm("" : "+v"(values.raw));
#endif
  return values;
}

HWY_INLINE const float* old_of(const IndirectOutput& output, const float* result) {
  return std::bit_cast<const float*>(std::bit_cast<std::uintptr_t>(result) + output.to_old);
}

/// `sums` has the vectors of one pixel after those of another, and `last` is for each one's last.
/// They start `skipped` channels after the output's first.
template <int Rows, int Vectors, class Last>
HWY_INLINE void store_tile(Vector (&sums)[Rows * Vectors], const IndirectOutput& output,
                           float* const* pixels, Index skipped, const Last last) {
  const Floats tag;
  const auto load = [&](const float* first, int column) HWY_ATTR {
    const float* const from = first + column * lanes;
    return column + 1 < Vectors ? AllLanes::load(from) : last.load(from);
  };
  const Index channel = output.first_channel + skipped;
  const Vector alpha = hn::Set(tag, float(output.epilogue.alpha));
#pragma GCC unroll 4
  for (int column = 0; column < Vectors; ++column) {
    const Vector bias =
        output.bias == nullptr ? hn::Zero(tag) : load(output.bias + skipped, column);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row)
      sums[row * Vectors + column] = hn::MulAdd(alpha, sums[row * Vectors + column], bias);
  }
  if (output.epilogue.beta != 0) {
    const Vector beta = hn::Set(tag, float(output.epilogue.beta));
#pragma GCC unroll 32
    for (int at = 0; at < Rows * Vectors; ++at) {
      const float* const old = old_of(output, pixels[at / Vectors] + channel);
      sums[at] = hn::MulAdd(beta, load(old, at % Vectors), sums[at]);
    }
  }
  apply_short_activation(tag, output.epilogue.activation, sums);
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    float* const to = pixels[row] + channel;
#pragma GCC unroll 4
    for (int column = 0; column + 1 < Vectors; ++column)
      AllLanes::store(sums[row * Vectors + column], to + column * lanes);
    last.store(sums[row * Vectors + Vectors - 1], to + (Vectors - 1) * lanes);
  }
}

}  // namespace faltung::cpu::HWY_NAMESPACE::indirect
HWY_AFTER_NAMESPACE();

#endif
