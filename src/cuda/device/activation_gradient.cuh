// The gradient of an activation, and of the norm before it.
#pragma once

#include "cuda/device/epilogue.cuh"

namespace faltung::cuda {

template <class Element>
struct Logistic {
  // The complement is no difference, which would lose the digits of a small one.
  __forceinline__ explicit Logistic(float of) {
    const float decay = exp_for<Element>(-fabsf(of));
    const float large = quotient_for<Element>(1.0F, 1 + decay);
    share = of < 0 ? large * decay : large;
    derivative = large * large * decay;
  }

  float share;
  float derivative;
};

/// dy times the derivative at z. As in PyTorch, it is 0 where the activation is flat, whatever dy
/// is.
template <class Element, int Function>
__forceinline__ float gradient_through(float dy, float z, float slope) {
  const auto of_product = [dy](float argument, float gain) {
    const Logistic<Element> logistic(argument);
    return dy * (logistic.share + logistic.derivative * gain);
  };
  switch (static_cast<Activation>(Function)) {
    case Activation::none:
      break;
    case Activation::relu:
      return z <= 0 ? 0 : dy;
    case Activation::gelu:
      return dy * (normal_share<Element>(z) + 0.39894228F * z * exp_for<Element>(-0.5F * z * z));
    case Activation::silu:
      return of_product(z, z);
    case Activation::leaky_relu:
      return z > 0 ? dy : slope * dy;
    case Activation::relu6:
      return z <= 0 || z >= 6 ? 0 : dy;
    case Activation::hardswish:
      return z <= -3 ? 0 : dy * (z < 3 ? z * (1.0F / 3) + 0.5F : 1);
    case Activation::gelu_tanh:
      return of_product(z * (1.59576912F + 0.0713548163F * z * z),
                        z * (1.59576912F + 0.214064449F * z * z));
    case Activation::sigmoid:
      return dy * Logistic<Element>(z).derivative;
    case Activation::hardsigmoid:
      return fabsf(z) < 3 ? dy * (1.0F / 6) : 0;
  }
  return dy;
}

/// Zeros if they are absent.
template <int Run>
__forceinline__ Vector<float, Run> load_floats(const ChannelFloats& of, int image, int channel,
                                               bool present = true) {
  return Vector<float, Run>::load(of.data + Index{image} * of.image_stride + channel,
                                  present && of.data != nullptr);
}

/// The norm of a run of channels.
template <int Run>
struct SavedNorm {
  static __forceinline__ SavedNorm load(const SavedArguments& saved, int image, int channel,
                                        bool present = true) {
    SavedNorm norm{load_floats<Run>(saved.mean, image, channel, present),
                   load_floats<Run>(saved.scale, image, channel, present),
                   load_floats<Run>(saved.shift, image, channel, present)};
#pragma unroll
    for (float& scale : norm.scales.at) scale = saved.scale.data == nullptr ? 1 : scale;
    return norm;
  }

  Vector<float, Run> means;
  Vector<float, Run> scales;
  Vector<float, Run> shifts;
};

/// What an epilogue's gradient reads beside a run of outputs.
template <class Element, EpilogueKind Kind, int Run>
struct SavedRun {
  using Values = Vector<Element, Run>;

  static __forceinline__ SavedRun load(const SavedArguments& saved, const Element* output,
                                       bool present) {
    SavedRun run{};
    if constexpr (Kind.saved_tensors > 0)
      run.x = load_global<Values::bytes>(output + saved.offset, present);
    if constexpr (Kind.saved_tensors > 1)
      run.preactivation = load_global<Values::bytes>(output + saved.preactivation_offset, present);
    return run;
  }

  /// Brings the line at `output` as far as the L2 cache.
  static __forceinline__ void prefetch(const SavedArguments& saved, const Element* output) {
    if constexpr (Kind.saved_tensors > 0) prefetch_line(output + saved.offset);
    if constexpr (Kind.saved_tensors > 1) prefetch_line(output + saved.preactivation_offset);
  }

  __forceinline__ Values distances(const SavedNorm<Run>& norm) const {
    Values values = Values::of(x);
#pragma unroll
    for (int i = 0; i < Run; ++i) values.at[i] -= norm.means.at[i];
    return values;
  }

  __forceinline__ auto gradient_bits(Values dy, const SavedNorm<Run>& norm, float slope) const {
    const Values from = Kind.saved_tensors > 1 ? Values::of(preactivation) : distances(norm);
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      const float z =
          Kind.saved_tensors > 1 ? from.at[i] : from.at[i] * norm.scales.at[i] + norm.shifts.at[i];
      dy.at[i] = gradient_through<Element, Kind.last_activation>(dy.at[i], z, slope);
    }
    return dy.bits();
  }

  Bits<Values::bytes> x;
  Bits<Values::bytes> preactivation;
};

}  // namespace faltung::cuda
