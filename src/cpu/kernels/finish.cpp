#include "cpu/kernels/finish.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/finish.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

#include "cpu/kernels/activation-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

template <class Real, class Function>
HWY_INLINE void finish_row(const Finishing& job, Offsets start, Loop along,
                           const Function& function) {
  const hn::ScalableTag<Real> tag;
  const auto alpha = hn::Set(tag, Real(job.epilogue.alpha));
  const auto beta = hn::Set(tag, Real(job.epilogue.beta));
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
    hn::StoreU(function(values), tag, sums + place);
  }
}

template <class Real>
void finish_slab(const Finishing& job, const Slab& slab) {
  visit_activation(hn::ScalableTag<Real>(), job.epilogue, [&](const auto& function) HWY_ATTR {
    const auto [outer, middle, along] = slab;
    for (Index i = 0; i < outer.count; ++i) {
      for (Index j = 0; j < middle.count; ++j) {
        finish_row<Real>(job, {i * outer.from + j * middle.from, i * outer.to + j * middle.to},
                         along, function);
      }
    }
  });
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
