// The operations of prologues and epilogues. Kernels call these, and name no activation.
#pragma once

#include "cuda/device/element.cuh"

namespace faltung::cuda {

template <class Real>
Real rectify(Real value) {
#if __CUDA_ARCH__ >= 800
  // One instruction, where comparing and selecting are two.
  if constexpr (is_same<Real, float>) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
    return value;
  }
#endif
  return value < 0 ? 0 : value;
}

template <class Real>
__forceinline__ Real within_six(Real value) {
  return value > 6 ? 6 : rectify(value);
}

// The hardware's approximations are off by a few bits of a float. Results of a half type can afford
// that, and the exact forms take too long for a kernel to keep up with the memory.
template <class Element, class Real>
__forceinline__ Real exp_for(Real value) {
  if constexpr (sizeof(Element) > 2) {
    return exp(value);
  } else {
    // NOLINTNEXTLINE(modernize-use-std-numbers)
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * 1.44269504F));
    return value;
  }
}

template <class Element, class Real>
__forceinline__ Real quotient_for(Real dividend, Real divisor) {
  if constexpr (sizeof(Element) > 2) {
    return dividend / divisor;
  } else {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(divisor));
    return dividend * divisor;
  }
}

/// The share of a normal distribution that lies below `value`.
template <class Element, class Real>
__forceinline__ Real normal_share(Real value) {
  if constexpr (sizeof(Element) > 2) {
    // NOLINTNEXTLINE(modernize-use-std-numbers)
    return erfc(value * Real(-0.70710678118654752)) / 2;
  } else {
    // Formula 26.2.17 of Abramowitz and Stegun, which is off by less than 1e-7.
    const float t = quotient_for<Element>(1.0F, 1 + 0.2316419F * fabsf(value));
    const float terms[] = {0.530702715F, -0.726576013F, 0.710706871F, -0.142248368F, 0.127414796F};
    float sum = terms[0];
#pragma unroll
    for (int i = 1; i < 5; ++i) sum = sum * t + terms[i];
    const float tail = sum * t * exp_for<Element>(-0.5F * value * value);
    return value < 0 ? tail : 1 - tail;
  }
}

/// For a result that is rounded to `Element`. Each of them keeps a NaN.
template <class Element, class Real>
__forceinline__ Real activate(Activation function, Real slope, Real value) {
  const auto times_sigmoid = [](Real factor, Real of) {
    return quotient_for<Element>(factor, 1 + exp_for<Element>(-of));
  };
  switch (function) {
    case Activation::none:
      break;
    case Activation::relu:
      return rectify(value);
    case Activation::gelu:
      return value * normal_share<Element>(value);
    case Activation::silu:
      return times_sigmoid(value, value);
    case Activation::leaky_relu:
      return value < 0 ? slope * value : value;
    case Activation::relu6:
      return within_six(value);
    case Activation::hardswish:
      return value * (within_six(value + 3) * (Real{1} / 6));
    case Activation::gelu_tanh:
      return times_sigmoid(
          value, value * (Real(1.5957691216057307) + Real(0.07135481627260025) * value * value));
    case Activation::sigmoid:
      return times_sigmoid(1, value);
    case Activation::hardsigmoid:
      return within_six(value + 3) * (Real{1} / 6);
  }
  return value;
}

/// For a function that is known only at run time. It branches once, and not for each value.
template <class Element, class Real, int Count, int Function = 1>
__forceinline__ void activate_all(const Epilogue& epilogue, Real (&values)[Count]) {
  constexpr auto function = static_cast<Activation>(Function);
  if (epilogue.activation == function) {
#pragma unroll
    for (Real& value : values) value = activate<Element>(function, Real(epilogue.slope), value);
  } else if constexpr (Function + 1 < sizeof activation_names / sizeof *activation_names) {
    if (epilogue.activation > function)
      activate_all<Element, Real, Count, Function + 1>(epilogue, values);
  }
}

/// The activation of an element of the image, and its rounding.
template <class Element, int Function>
struct PrologueOp {
  double operator()(double value) const {
    using Real = ComputeType<Element>;
    constexpr auto function = static_cast<Activation>(Function);
    return Element(activate<Element>(function, Real(slope), Real(value)));
  }

  double slope;
};

/// The bits of the activated values. Conversion to a half type does a ReLU at no cost.
template <int Function, class Element, int Count>
__forceinline__ auto activated_bits(Vector<Element, Count> values, ComputeType<Element> slope) {
  constexpr auto function = static_cast<Activation>(Function);
  if constexpr (function == Activation::relu && sizeof(Element) == 2 && Count % 2 == 0) {
    Bits<2 * Count> bits;
#pragma unroll
    for (int word = 0; word < Count / 2; ++word)
      bits.at[word] = Element::pack_rectified(values.at[2 * word], values.at[2 * word + 1]);
    return bits;
  } else {
#pragma unroll
    for (auto& value : values.at) value = activate<Element>(function, slope, value);
    return values.bits();
  }
}

/// For kernels that write their outputs one by one, and would else hold every formula many times.
template <class Element, class Real>
__noinline__ Real activate_apart(Activation function, Real slope, Real value) {
  return activate<Element>(function, slope, value);
}

/// Writes one output. `bias` points at its own value, or is null.
template <class Element, class Real>
void finish(const Epilogue& epilogue, Real sum, const Element* bias, Element& out) {
  Real value = Real(epilogue.alpha) * sum;
  if (epilogue.beta != 0) value += Real(epilogue.beta) * out;
  if (bias != nullptr) value += *bias;
  auto result = ComputeType<Element>(value);
  if (epilogue.activation > Activation::relu)
    result = activate_apart<Element>(epilogue.activation, decltype(result)(epilogue.slope), result);
  out = Element(epilogue.activation == Activation::relu ? rectify(result) : result);
}

template <class Element, EpilogueKind Kind>
using BiasType = typename Choice<Kind.has_wide_bias != 0, float, Element>::Type;

template <class Real>
struct ChannelTerms {
  /// With alpha.
  Real scale;
  Real bias;
};

/// The epilogue of a sweep up to its activation, without a branch.
template <class Element, EpilogueKind Kind>
class EpilogueOp {
  using Real = ComputeType<Element>;

 public:
  explicit EpilogueOp(const SweepArguments& arguments)
      : arguments_(arguments),
        alpha_(Real(arguments.epilogue.alpha)),
        beta_(Real(arguments.epilogue.beta)) {}

  Real slope() const { return Real(arguments_.epilogue.slope); }

  Real bias_of(int channel) const {
    const auto* biases = static_cast<const BiasType<Element, Kind>*>(arguments_.bias);
    return biases == nullptr ? Real(0) : Real(biases[channel * arguments_.bias_stride]);
  }

  Real scale_of(int channel) const {
    if constexpr (Kind.has_scale == 0) return alpha_;
    return alpha_ * read_coefficient(arguments_.block.scale, 0, channel, 1);
  }

  ChannelTerms<Real> terms_of(int channel) const { return {scale_of(channel), bias_of(channel)}; }

  Real operator()(Real sum, Real old, const ChannelTerms<Real>& terms) const {
    constexpr EpilogueKind epilogue_kind = Kind;
    return terms.scale * sum +
           (epilogue_kind.has_beta != 0 ? beta_ * old + terms.bias : terms.bias);
  }

 private:
  const SweepArguments& arguments_;
  Real alpha_;
  Real beta_;
};

}  // namespace faltung::cuda
