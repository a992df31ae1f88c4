// Loads and stores of all or the first lanes of a vector of floats, from and to f32 or bf16.
// Highway includes this once for each target.
#if defined(FALTUNG_LANES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FALTUNG_LANES_INL
#undef FALTUNG_LANES_INL
#else
#define FALTUNG_LANES_INL
#endif

#include <hwy/highway.h>

#include <cstring>

#include "cpu/kernels/convert-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE::indirect {

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

inline constexpr Index lanes = lanes_of<Floats>;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
// Older releases of Highway have no target with these instructions.
HWY_INLINE bool has_bf16_instructions() { return __builtin_cpu_supports("avx512bf16"); }

using Halves = hn::Rebind<std::uint16_t, Floats>;

// A subnormal number may become 0, which the window contract allows of a result.
HWY_INLINE hn::Vec<Halves> rounded(Vector values) {
  hn::Vec<Halves> bits;
  if (HWY_LIKELY(has_bf16_instructions())) {
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(bits.raw) : "v"(values.raw));
    return bits;
  }
  return round_to_bf16(Floats(), values);
}
#endif

struct AllLanes {
  template <class Element>
  static HWY_INLINE Vector load(const Element* from) {
    return load_widened(Floats(), from);
  }
  template <class Element>
  static HWY_INLINE void store(Vector values, Element* to) {
    store_narrowed(values, Floats(), to);
  }
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  static HWY_INLINE void store(Vector values, BFloat16* to) {
    hn::StoreU(rounded(values), Halves(), &to->bits);
  }
#endif
};

/// It touches no memory after them, and loads zeros there.
class FirstLanes {
 public:
  HWY_INLINE explicit FirstLanes(Index count) : count_(count) {}

  template <class Element>
  HWY_INLINE Vector load(const Element* from) const {
    return count_ == lanes ? AllLanes::load(from) : load_part(from, count_);
  }
  template <class Element>
  HWY_INLINE void store(Vector values, Element* to) const {
    count_ == lanes ? AllLanes::store(values, to) : store_part(values, to, count_);
  }

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  HWY_INLINE Vector load(const float* from) const {
    return hn::MaskedLoad(hn::FirstN(Floats(), count_), Floats(), from);
  }
  HWY_INLINE void store(Vector values, float* to) const {
    // Some processors take many cycles for a masked store of AVX2.
    if (HWY_TARGET == HWY_AVX2 && count_ == lanes) return AllLanes::store(values, to);
    hn::BlendedStore(values, hn::FirstN(Floats(), count_), Floats(), to);
  }
#endif
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  HWY_INLINE Vector load(const BFloat16* from) const {
    return widen_bf16(Floats(),
                      hn::MaskedLoad(hn::FirstN(Halves(), count_), Halves(), &from->bits));
  }
  HWY_INLINE void store(Vector values, BFloat16* to) const {
    hn::BlendedStore(rounded(values), hn::FirstN(Halves(), count_), Halves(), &to->bits);
  }
#endif

 private:
  template <class Element>
  static HWY_NOINLINE Vector load_part(const Element* from, Index count) {
    Element room[lanes] = {};
    std::memcpy(room, from, count * sizeof(Element));
    return AllLanes::load(room);
  }
  template <class Element>
  static HWY_NOINLINE void store_part(Vector values, Element* to, Index count) {
    Element room[lanes];
    AllLanes::store(values, room);
    std::memcpy(to, room, count * sizeof(Element));
  }

  Index count_;
};

}  // namespace faltung::cpu::HWY_NAMESPACE::indirect
HWY_AFTER_NAMESPACE();

#endif
