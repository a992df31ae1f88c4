// Vector loads and stores of any element type, in its compute type. They round and keep NaN as
// problem/element.hpp does, which Highway's own conversions do not on every target.
#if defined(FALTUNG_CONVERT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FALTUNG_CONVERT_INL
#undef FALTUNG_CONVERT_INL
#else
#define FALTUNG_CONVERT_INL
#endif

#include <hwy/highway.h>

#include <type_traits>

#include "cpu/kernels/loops.hpp"
#include "problem/element.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class Tag>
constexpr auto lanes_of = static_cast<Index>(hn::MaxLanes(Tag()));

constexpr bool converts_f16_in_hardware =
    HWY_ARCH_X86 ? HWY_TARGET <= HWY_AVX2 : HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128;
// Highway's emulation turns an infinite double into the largest float.
constexpr bool converts_f64_in_hardware = HWY_TARGET < HWY_EMU128;

template <class Tag, class Bits>
HWY_INLINE hn::Vec<Tag> widen_bf16(Tag tag, Bits bits) {
  return hn::BitCast(tag, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<Tag>(), bits)));
}

template <class Tag>
HWY_INLINE auto round_to_bf16(Tag /*tag*/, hn::Vec<Tag> values) {
  const hn::RebindToUnsigned<Tag> words;
  const auto wide = hn::BitCast(words, values);
  const auto is_odd = hn::And(hn::ShiftRight<16>(wide), hn::Set(words, 1));
  const auto rounded = hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(values)),
                                      hn::Or(wide, hn::Set(words, 0x400000)),
                                      hn::Add(wide, hn::Add(is_odd, hn::Set(words, 0x7fff))));
  const auto upper = hn::BitCast(hn::RebindToSigned<Tag>(), hn::ShiftRight<16>(rounded));
  return hn::DemoteTo(hn::Rebind<std::uint16_t, Tag>(), upper);
}

template <class Tag, class Element>
HWY_INLINE hn::Vec<Tag> load_widened(Tag tag, const Element* from) {
  if constexpr (std::is_same_v<Element, hn::TFromD<Tag>>) {
    return hn::LoadU(tag, from);
  } else if constexpr (std::is_same_v<Element, float>) {
    return hn::PromoteTo(tag, hn::LoadU(hn::Rebind<float, Tag>(), from));
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    return widen_bf16(tag, hn::LoadU(hn::Rebind<std::uint16_t, Tag>(), &from->bits));
  } else if constexpr (converts_f16_in_hardware) {
    const auto bits = hn::LoadU(hn::Rebind<std::uint16_t, Tag>(), &from->bits);
    return hn::PromoteTo(tag, hn::BitCast(hn::Rebind<hwy::float16_t, Tag>(), bits));
  } else {
    float wide[lanes_of<Tag>];
    for (Index lane = 0; lane < lanes_of<Tag>; ++lane) wide[lane] = from[lane];
    return hn::LoadU(tag, wide);
  }
}

template <class Tag, class Element>
HWY_INLINE void store_narrowed(hn::Vec<Tag> values, Tag tag, Element* to) {
  if constexpr (std::is_same_v<Element, hn::TFromD<Tag>>) {
    hn::StoreU(values, tag, to);
  } else if constexpr (std::is_same_v<Element, float> && converts_f64_in_hardware) {
    const hn::Rebind<float, Tag> floats;
    hn::StoreU(hn::DemoteTo(floats, values), floats, to);
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    hn::StoreU(round_to_bf16(tag, values), hn::Rebind<std::uint16_t, Tag>(), &to->bits);
  } else if constexpr (std::is_same_v<Element, Float16> && converts_f16_in_hardware) {
    const hn::Rebind<std::uint16_t, Tag> halves;
    const auto narrow = hn::DemoteTo(hn::Rebind<hwy::float16_t, Tag>(), values);
    hn::StoreU(hn::BitCast(halves, narrow), halves, &to->bits);
  } else {
    hn::TFromD<Tag> wide[lanes_of<Tag>];
    hn::StoreU(values, tag, wide);
    for (Index lane = 0; lane < lanes_of<Tag>; ++lane) to[lane] = Element(wide[lane]);
  }
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
