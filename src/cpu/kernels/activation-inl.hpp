// The activations on vectors. Highway includes this once for each target.
#if defined(FALTUNG_ACTIVATION_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FALTUNG_ACTIVATION_INL
#undef FALTUNG_ACTIVATION_INL
#else
#define FALTUNG_ACTIVATION_INL
#endif

#include <hwy/highway.h>

#include <numbers>
#include <type_traits>

#include "cpu/kernels/activation.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// These two keep a NaN, which Highway leaves open. x86 gives the second operand then.
inline constexpr bool limits_keep_nan = HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3;

template <class Vector>
HWY_INLINE Vector at_least(Vector limit, Vector values) {
  if constexpr (limits_keep_nan) return hn::Max(limit, values);
  return hn::IfThenElse(hn::Lt(values, limit), limit, values);
}

template <class Vector>
HWY_INLINE Vector at_most(Vector limit, Vector values) {
  if constexpr (limits_keep_nan) return hn::Min(limit, values);
  return hn::IfThenElse(hn::Gt(values, limit), limit, values);
}

template <class Tag>
HWY_INLINE hn::Vec<Tag> clamped(Tag tag, hn::Vec<Tag> values, float least, float most) {
  return at_most(hn::Set(tag, most), at_least(hn::Set(tag, least), values));
}

// addend + exp(-values), in f32. It is infinite below -88.4, and exp stays above 1.6e-38. The
// polynomial is a minimax fit for half a power of two each way, with a relative error below 1e-7.
template <class Tag>
HWY_INLINE hn::Vec<Tag> plus_decay(Tag tag, float addend, hn::Vec<Tag> values) {
  const auto distance = clamped(tag, values, -89.0F, 87.0F);
  // Adding it rounds to an integer, and leaves that with the exponent's bias in the low bits.
  const auto shifter = hn::Set(tag, 0x1.8p23F + 127);
  const auto shifted = hn::MulAdd(distance, hn::Set(tag, -std::numbers::log2e_v<float>), shifter);
  const auto power = hn::Sub(shifted, shifter);
  // ln 2 comes in two parts, of which the first times `power` is exact.
  // NOLINTNEXTLINE(modernize-use-std-numbers)
  auto rest = hn::MulAdd(power, hn::Set(tag, 0.693359375F), distance);
  rest = hn::MulAdd(power, hn::Set(tag, -2.12194440e-4F), rest);
  auto sum = hn::Set(tag, -0.00829022937F);
#pragma GCC unroll 5
  for (const float term : {0.0418983921F, -0.166676402F, 0.499991447F, -0.999999702F, 1.0F})
    sum = hn::MulAdd(sum, rest, hn::Set(tag, term));
  const auto bits = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag>(), shifted));
  return hn::MulAdd(sum, hn::BitCast(tag, bits), hn::Set(tag, addend));
}

// The share of a normal distribution that lies below `values`. The polynomial is a least-squares
// fit of erfc(z) * exp(z * z) / 2, with a relative error below 4e-7.
template <class Tag>
HWY_INLINE hn::Vec<Tag> normal_share(Tag tag, hn::Vec<Tag> values) {
  constexpr float terms[] = {0.0237964734F, -0.0846040565F, 0.0698372325F,
                             0.0144101752F, 0.0587522943F,  0.0893031365F,
                             0.102675996F,  0.112999944F,   0.112828965F};
  const auto one = hn::Set(tag, 1.0F);
  const auto distance = hn::Abs(values);
  const auto t =
      hn::Div(one, hn::MulAdd(distance, hn::Set(tag, 0.4F / std::numbers::sqrt2_v<float>), one));
  auto sum = hn::Zero(tag);
#pragma GCC unroll 9
  for (const float term : terms) sum = hn::Mul(hn::Add(sum, hn::Set(tag, term)), t);
  const auto exponent = hn::Mul(hn::Mul(distance, distance), hn::Set(tag, 0.5F));
  // Further out the tail is subnormal, which is slow.
  sum = hn::IfThenZeroElse(hn::Gt(exponent, hn::Set(tag, 82.0F)), sum);
  const auto tail = hn::Mul(sum, plus_decay(tag, 0, exponent));
  return hn::IfThenElse(hn::Lt(values, hn::Zero(tag)), tail, hn::Sub(one, tail));
}

/// Whether it takes so few instructions that each kernel can afford a copy.
constexpr bool is_short(Activation function) {
  return function == Activation::none || function == Activation::relu ||
         function == Activation::relu6;
}

/// Does nothing for any other.
template <class Tag, int Count>
HWY_INLINE void apply_short_activation(Tag tag, Activation function,
                                       hn::Vec<Tag> (&values)[Count]) {
  if (function != Activation::relu && function != Activation::relu6) return;
#pragma GCC unroll 32
  for (auto& value : values) value = at_least(hn::Zero(tag), value);
  if (function == Activation::relu) return;
#pragma GCC unroll 32
  for (auto& value : values) value = at_most(hn::Set(tag, 6), value);
}

/// Calls `visit` with the activation as a function of a vector.
template <class Tag, class Visit>
HWY_INLINE void visit_activation(Tag tag, const Epilogue& epilogue, const Visit& visit) {
  using Real = hn::TFromD<Tag>;
  using Vector = hn::Vec<Tag>;
  const Activation function = epilogue.activation;
  if (is_short(function)) {
    return visit([tag, function](Vector values) HWY_ATTR {
      Vector one[] = {values};
      apply_short_activation(tag, function, one);
      return one[0];
    });
  }
  const auto ramp = [tag](Vector values) HWY_ATTR {
    const Vector raised = clamped(tag, hn::Add(values, hn::Set(tag, 3)), 0, 6);
    return hn::Mul(raised, hn::Set(tag, Real{1} / 6));
  };
  if (function == Activation::leaky_relu) {
    return visit([tag, slope = Real(epilogue.slope)](Vector values) HWY_ATTR {
      const Vector sloped = hn::Mul(values, hn::Set(tag, slope));
      return hn::IfThenElse(hn::Lt(values, hn::Zero(tag)), sloped, values);
    });
  }
  if (function == Activation::hardsigmoid) return visit(ramp);
  if (function == Activation::hardswish)
    return visit([ramp](Vector values) HWY_ATTR { return hn::Mul(values, ramp(values)); });
  if constexpr (std::is_same_v<Real, float>) {
    if (function == Activation::silu) {
      return visit([tag](Vector values)
                       HWY_ATTR { return hn::Div(values, plus_decay(tag, 1, values)); });
    }
    if (function == Activation::sigmoid) {
      return visit([tag](Vector values)
                       HWY_ATTR { return hn::Div(hn::Set(tag, 1), plus_decay(tag, 1, values)); });
    }
    if (function == Activation::gelu) {
      return visit([tag](Vector values)
                       HWY_ATTR { return hn::Mul(values, normal_share(tag, values)); });
    }
    if (function == Activation::gelu_tanh) {
      return visit([tag](Vector values) HWY_ATTR {
        const Vector gain = hn::MulAdd(hn::Mul(values, values), hn::Set(tag, float(gelu_cubic)),
                                       hn::Set(tag, float(gelu_linear)));
        return hn::Div(values, plus_decay(tag, 1, hn::Mul(values, gain)));
      });
    }
  }
  // A function needs no vector form to run.
  visit([tag, &epilogue](Vector values) HWY_ATTR {
    Real lanes[hn::MaxLanes(Tag())];
    hn::StoreU(values, tag, lanes);
    for (Real& lane : lanes) lane = activate(epilogue, lane);
    return hn::LoadU(tag, lanes);
  });
}

/// Calls `visit` with a function of two vectors of floats: dy times the derivative at z. As in
/// PyTorch, it is 0 where the activation is flat, whatever dy is.
template <class Tag, class Visit>
HWY_INLINE void visit_gradient(Tag tag, const Epilogue& epilogue, const Visit& visit) {
  using Vector = hn::Vec<Tag>;
  const auto all = [tag](double value) HWY_ATTR { return hn::Set(tag, float(value)); };
  // Its complement is no difference, which would lose the digits of a small one.
  const auto logistic = [tag, all](Vector of, Vector& complement) HWY_ATTR {
    const Vector decay = plus_decay(tag, 0, hn::Abs(of));
    const Vector large = hn::Div(all(1), hn::Add(all(1), decay));
    const Vector small = hn::Mul(large, decay);
    complement = hn::IfThenElse(hn::Lt(of, all(0)), large, small);
    return hn::IfThenElse(hn::Lt(of, all(0)), small, large);
  };
  const auto of_product = [logistic](Vector dy, Vector argument, Vector gain) HWY_ATTR {
    Vector complement;
    const Vector share = logistic(argument, complement);
    return hn::Mul(dy, hn::MulAdd(hn::Mul(share, complement), gain, share));
  };
  switch (epilogue.activation) {
    case Activation::none:
      return visit([](Vector dy, Vector) HWY_ATTR { return dy; });
    case Activation::relu:
      return visit([all](Vector dy, Vector z)
                       HWY_ATTR { return hn::IfThenZeroElse(hn::Le(z, all(0)), dy); });
    case Activation::gelu:
      return visit([tag, all](Vector dy, Vector z) HWY_ATTR {
        const Vector density = hn::Mul(plus_decay(tag, 0, hn::Mul(hn::Mul(z, z), all(0.5))),
                                       all(std::numbers::inv_sqrtpi / std::numbers::sqrt2));
        return hn::Mul(dy, hn::MulAdd(z, density, normal_share(tag, z)));
      });
    case Activation::silu:
      return visit([of_product](Vector dy, Vector z) HWY_ATTR { return of_product(dy, z, z); });
    case Activation::leaky_relu:
      return visit([all, slope = epilogue.slope](Vector dy, Vector z) HWY_ATTR {
        return hn::IfThenElse(hn::Gt(z, all(0)), dy, hn::Mul(dy, all(slope)));
      });
    case Activation::relu6:
      return visit([all](Vector dy, Vector z) HWY_ATTR {
        return hn::IfThenZeroElse(hn::Or(hn::Le(z, all(0)), hn::Ge(z, all(6))), dy);
      });
    case Activation::hardswish:
      return visit([all](Vector dy, Vector z) HWY_ATTR {
        const Vector on_ramp = hn::Mul(dy, hn::MulAdd(z, all(1.0 / 3), all(0.5)));
        return hn::IfThenZeroElse(hn::Le(z, all(-3)),
                                  hn::IfThenElse(hn::Lt(z, all(3)), on_ramp, dy));
      });
    case Activation::gelu_tanh:
      return visit([all, of_product](Vector dy, Vector z) HWY_ATTR {
        const auto cubic = [&](double factor) HWY_ATTR {
          return hn::Mul(z, hn::MulAdd(hn::Mul(z, z), all(factor * gelu_cubic), all(gelu_linear)));
        };
        return of_product(dy, cubic(1), cubic(3));
      });
    case Activation::sigmoid:
      return visit([logistic](Vector dy, Vector z) HWY_ATTR {
        Vector complement;
        const Vector share = logistic(z, complement);
        return hn::Mul(dy, hn::Mul(share, complement));
      });
    case Activation::hardsigmoid:
      return visit([all](Vector dy, Vector z) HWY_ATTR {
        return hn::IfThenElseZero(hn::Lt(hn::Abs(z), all(3)), hn::Mul(dy, all(1.0 / 6)));
      });
  }
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
