#include "cpu/kernels/finish.hpp"

#include <numbers>
#include <type_traits>

#include "cpu/kernels/activation.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/finish.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The share of a normal distribution that lies more than `distance` above its mean. The polynomial
// is a least-squares fit of erfc(z) * exp(z * z) / 2, with a relative error below 4e-7.
template <class Tag>
HWY_INLINE hn::Vec<Tag> normal_tail(Tag tag, hn::Vec<Tag> distance) {
  constexpr float terms[] = {0.0237964734F, -0.0846040565F, 0.0698372325F,
                             0.0144101752F, 0.0587522943F,  0.0893031365F,
                             0.102675996F,  0.112999944F,   0.112828965F};
  const auto one = hn::Set(tag, 1.0F);
  const auto t =
      hn::Div(one, hn::MulAdd(distance, hn::Set(tag, 0.4F / std::numbers::sqrt2_v<float>), one));
  auto sum = hn::Zero(tag);
#pragma GCC unroll 9
  for (const float term : terms) sum = hn::Mul(hn::Add(sum, hn::Set(tag, term)), t);
  return hn::Mul(sum, hn::Exp(tag, hn::Mul(hn::Mul(distance, distance), hn::Set(tag, -0.5F))));
}

template <class Tag>
HWY_INLINE hn::Vec<Tag> activate_lanes(Tag tag, Activation function, hn::Vec<Tag> values) {
  using Real = hn::TFromD<Tag>;
  const auto is_negative = hn::Lt(values, hn::Zero(tag));
  if (function == Activation::relu) return hn::IfThenZeroElse(is_negative, values);
  if constexpr (std::is_same_v<Real, float>) {
    if (function == Activation::gelu || function == Activation::silu) {
      const auto one = hn::Set(tag, 1.0F);
      // Past this the gate is 0 or 1, and the exponential would leave its range.
      const auto distance = hn::Min(hn::Abs(values), hn::Set(tag, 200.0F));
      auto tail = one;
      if (function == Activation::gelu) {
        tail = normal_tail(tag, distance);
      } else {
        const auto small = hn::Exp(tag, hn::Neg(distance));
        tail = hn::Div(small, hn::Add(one, small));
      }
      return hn::Mul(values, hn::IfThenElse(is_negative, tail, hn::Sub(one, tail)));
    }
  }
  // A function needs no vector form to run.
  Real lanes[hn::MaxLanes(Tag())];
  hn::StoreU(values, tag, lanes);
  for (Real& lane : lanes) lane = activate(function, lane);
  return hn::LoadU(tag, lanes);
}

template <class Real>
HWY_INLINE void finish_row(const Finishing& job, Offsets start, Loop along) {
  const hn::ScalableTag<Real> tag;
  const auto alpha = hn::Set(tag, Real(job.epilogue.alpha));
  const auto beta = hn::Set(tag, Real(job.epilogue.beta));
  const Activation function = job.epilogue.activation;
  Real* const sums = job.sums.as<Real>();
  const Real* const old = job.old.as<Real>();
  const Real* const bias = job.bias.as<Real>();
  const auto shared_bias = bias == nullptr ? hn::Zero(tag) : hn::Set(tag, bias[start.from]);
  for (Index at = 0; at < along.count; at += static_cast<Index>(hn::Lanes(tag))) {
    const Index place = start.to + at * along.to;
    const auto offset =
        along.from == 0 ? shared_bias : hn::LoadU(tag, bias + start.from + at * along.from);
    auto values = hn::MulAdd(alpha, hn::LoadU(tag, sums + place), offset);
    if (old != nullptr) values = hn::MulAdd(beta, hn::LoadU(tag, old + place), values);
    if (function != Activation::none) values = activate_lanes(tag, function, values);
    hn::StoreU(values, tag, sums + place);
  }
}

template <class Real>
void finish_slab(const Finishing& job, const Slab& slab) {
  const auto [outer, middle, along] = slab;
  for (Index i = 0; i < outer.count; ++i) {
    for (Index j = 0; j < middle.count; ++j) {
      finish_row<Real>(job, {i * outer.from + j * middle.from, i * outer.to + j * middle.to},
                       along);
    }
  }
}

}  // namespace

FinishKernel describe_finish(DType dtype) {
  return dtype == DType::f64 ? finish_slab<double> : finish_slab<float>;
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_finish);

FinishKernel finish_kernel(DType dtype) { return HWY_DYNAMIC_DISPATCH(describe_finish)(dtype); }

}  // namespace faltung::cpu
#endif
