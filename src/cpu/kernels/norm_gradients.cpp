#include "cpu/kernels/norm_gradients.hpp"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/norm_gradients.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

#include "cpu/kernels/activation-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

using FloatTag = hn::ScalableTag<float>;
using FloatVector = hn::Vec<FloatTag>;

HWY_INLINE FloatVector load_or(const float* array, Index at, float fallback) {
  return array == nullptr ? hn::Set(FloatTag(), fallback) : hn::LoadU(FloatTag(), array + at);
}

// `combine(factors, z)` gives the activation or its gradient.
template <class Combine>
HWY_INLINE void map_with(const NormRun run, Index count, const Combine& combine) {
  using enum NormPass::Slot;
  const FloatTag tag;
  const auto& arrays = run.arrays;
  for (Index at = 0; at < count; at += static_cast<Index>(hn::Lanes(tag))) {
    const auto load = [&](NormPass::Slot slot, float fallback = 0)
                          HWY_ATTR { return load_or(arrays[slot], at, fallback); };
    const FloatVector distances = hn::Sub(load(x), load(mean));
    const FloatVector scales = load(scale, 1);
    FloatVector z = hn::MulAdd(distances, scales, load(shift));
    if (arrays[addend] != nullptr) z = hn::MulAdd(load(addend), load(addend_scale, 1), z);
    if (arrays[preactivation] != nullptr) z = load(preactivation);
    const FloatVector factors =
        hn::MulAdd(hn::Add(load(dy, 1), load(dy2)), load(gate, 1), load(offset));
    FloatVector values = combine(factors, z);
    if (run.result == NormPass::Result::input_gradient) {
      values = hn::MulAdd(values, scales, load(constant));
      if (arrays[x_factor] != nullptr) values = hn::MulAdd(distances, load(x_factor), values);
    }
    hn::StoreU(values, tag, arrays[y] + at);
  }
}

void map_norm(const NormRun& run, Index count) {
  if (run.result != NormPass::Result::activation) {
    return visit_gradient(FloatTag(), run.function,
                          [&](const auto& gradient) HWY_ATTR { map_with(run, count, gradient); });
  }
  visit_activation(FloatTag(), run.function, [&](const auto& function) HWY_ATTR {
    map_with(run, count, [&](FloatVector factors, FloatVector z) HWY_ATTR {
      return hn::Mul(factors, function(z));
    });
  });
}

void add_products(const NormRun& run, Index count) {
  const FloatTag tag;
  const auto arrays = run.arrays;
  for (Index at = 0; at < count; at += static_cast<Index>(hn::Lanes(tag))) {
    const auto load = [&](NormPass::Slot slot) HWY_ATTR { return load_or(arrays[slot], at, 0); };
    const auto is_term = hn::FirstN(tag, count - at);
    const FloatVector values = hn::IfThenElseZero(is_term, load(NormPass::y));
    const FloatVector distances =
        hn::IfThenElseZero(is_term, hn::Sub(load(NormPass::x), load(NormPass::mean)));
    hn::StoreU(hn::Add(values, load(NormPass::sum)), tag, arrays[NormPass::sum] + at);
    hn::StoreU(hn::MulAdd(values, distances, load(NormPass::product_sum)), tag,
               arrays[NormPass::product_sum] + at);
  }
}

void differentiate_pixel(const PixelGradient& pixel, Index channels) {
  const FloatTag tag;
  // Of what `terms(at)` gives for the channels from there on.
  const auto mean_of = [&](const auto& terms) HWY_ATTR {
    FloatVector sums = hn::Zero(tag);
    for (Index at = 0; at < channels; at += static_cast<Index>(hn::Lanes(tag)))
      sums = hn::Add(sums, hn::IfThenElseZero(hn::FirstN(tag, channels - at), terms(at)));
    return hn::Div(hn::SumOfLanes(tag, sums), hn::Set(tag, float(channels)));
  };
  const auto load = [&](const float* array, Index at)
                        HWY_ATTR { return hn::LoadU(tag, array + at); };
  const auto store = [&](FloatVector values, float* array, Index at) HWY_ATTR {
    hn::StoreU(values, tag, array + at);
    return values;
  };
  const FloatVector mean = mean_of([&](Index at) HWY_ATTR { return load(pixel.x, at); });
  // What the rounding of the mean has left.
  const FloatVector rest = mean_of(
      [&](Index at) HWY_ATTR { return store(hn::Sub(load(pixel.x, at), mean), pixel.x, at); });
  const FloatVector variance = mean_of([&](Index at) HWY_ATTR {
    const FloatVector distances = store(hn::Sub(load(pixel.x, at), rest), pixel.x, at);
    return hn::Mul(distances, distances);
  });
  const FloatVector factor =
      hn::Div(hn::Set(tag, 1), hn::Sqrt(hn::Add(variance, hn::Set(tag, pixel.epsilon))));
  const FloatVector mean_gradient = mean_of([&](Index at) HWY_ATTR {
    const FloatVector dy = load(pixel.dy, at);
    const FloatVector normalized = store(hn::Mul(load(pixel.x, at), factor), pixel.x, at);
    store(hn::MulAdd(dy, normalized, load(pixel.scale_sums, at)), pixel.scale_sums, at);
    store(hn::Add(dy, load(pixel.shift_sums, at)), pixel.shift_sums, at);
    return store(hn::Mul(dy, load(pixel.scales, at)), pixel.dy, at);
  });
  const FloatVector mean_product =
      mean_of([&](Index at) HWY_ATTR { return hn::Mul(load(pixel.dy, at), load(pixel.x, at)); });
  for (Index at = 0; at < channels; at += static_cast<Index>(hn::Lanes(tag))) {
    const FloatVector centered = hn::Sub(load(pixel.dy, at), mean_gradient);
    store(hn::Mul(hn::NegMulAdd(load(pixel.x, at), mean_product, centered), factor), pixel.dy, at);
  }
}

}  // namespace

NormGradientKernels describe_norm_gradients() {
  return {map_norm, add_products, differentiate_pixel};
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_norm_gradients);

NormGradientKernels norm_gradient_kernels() {
  return HWY_DYNAMIC_DISPATCH(describe_norm_gradients)();
}

}  // namespace faltung::cpu
#endif
