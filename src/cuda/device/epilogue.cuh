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

/// Each of them keeps a NaN.
template <class Real>
Real activate(Activation function, Real value) {
  if (function == Activation::relu) return rectify(value);
  // NOLINTNEXTLINE(modernize-use-std-numbers)
  if (function == Activation::gelu) return value * erfc(value * Real(-0.70710678118654752)) / 2;
  if (function == Activation::silu) return value / (1 + exp(-value));
  return value;
}

/// For a function that is known only at run time. It branches once, and not for each value.
template <class Real, int Count>
__forceinline__ void activate_all(Activation function, Real (&values)[Count]) {
  if (function == Activation::relu) {
#pragma unroll
    for (Real& value : values) value = rectify(value);
  } else if (function != Activation::none) {
#pragma unroll
    for (Real& value : values) value = activate(function, value);
  }
}

/// Maps an element of the image.
template <int Function>
struct PrologueOp {
  template <class Element>
  Element operator()(Element value) const {
    constexpr auto function = static_cast<Activation>(Function);
    if constexpr (function == Activation::none) return value;
    return Element(activate(function, ComputeType<Element>(value)));
  }
};

/// The bits of the activated values. Conversion to a half type does a ReLU at no cost.
template <int Function, class Element, int Count>
__forceinline__ auto activated_bits(Vector<Element, Count> values) {
  constexpr auto function = static_cast<Activation>(Function);
  if constexpr (function == Activation::relu && sizeof(Element) == 2 && Count % 2 == 0) {
    Bits<2 * Count> bits;
#pragma unroll
    for (int word = 0; word < Count / 2; ++word)
      bits.at[word] = Element::pack_rectified(values.at[2 * word], values.at[2 * word + 1]);
    return bits;
  } else {
#pragma unroll
    for (auto& value : values.at) value = activate(function, value);
    return values.bits();
  }
}

/// Writes one output. `bias` points at its own value, or is null.
template <class Element, class Real>
void finish(const Epilogue& epilogue, Real sum, const Element* bias, Element& out) {
  Real value = Real(epilogue.alpha) * sum;
  if (epilogue.beta != 0) value += Real(epilogue.beta) * out;
  if (bias != nullptr) value += *bias;
  out = Element(activate(epilogue.activation, ComputeType<Element>(value)));
}

/// The epilogue of a sweep up to its activation, without a branch.
template <class Element, EpilogueKind Kind>
class EpilogueOp {
  using Real = ComputeType<Element>;

 public:
  explicit EpilogueOp(const SweepArguments& arguments)
      : arguments_(arguments),
        alpha_(Real(arguments.epilogue.alpha)),
        beta_(Real(arguments.epilogue.beta)) {}

  Real bias_of(int channel) const {
    const auto* biases = static_cast<const Element*>(arguments_.bias);
    return biases == nullptr ? Real(0) : Real(biases[channel * arguments_.bias_stride]);
  }

  Real operator()(Real sum, Real old, Real bias) const {
    constexpr EpilogueKind epilogue_kind = Kind;
    return alpha_ * sum + (epilogue_kind.has_beta != 0 ? beta_ * old + bias : bias);
  }

 private:
  const SweepArguments& arguments_;
  Real alpha_;
  Real beta_;
};

}  // namespace faltung::cuda
