// The values that random problems do not reach: ties, infinities and NaN.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/kernels/activation.hpp"
#include "cpu/kernels/finish.hpp"
#include "cpu/kernels/move.hpp"
#include "problem/element.hpp"
#include "support/simd_target.hpp"

namespace faltung::test {
namespace {

using CpuKernels = OnSimdTarget;

template <class Value>
cpu::Pointer pointer_to(std::vector<Value>& values) {
  return {reinterpret_cast<std::byte*>(values.data()), sizeof(Value)};
}

bool is_same_value(float first, float second) {
  return std::isnan(first) ? std::isnan(second)
                           : std::bit_cast<int>(first) == std::bit_cast<int>(second);
}

template <class Half>
void expect_scalar_conversions(DType dtype) {
  const cpu::MoveKernels kernels = cpu::move_kernels(dtype, dtype);
  std::vector<Half> halves(1 << 16);
  for (std::uint16_t bits = 0; Half& half : halves) half.bits = bits++;
  std::vector<float> floats(halves.size());
  kernels.load(pointer_to(halves), pointer_to(floats), {{{}, {}, {std::ssize(halves), 1, 1}}});
  ASSERT_TRUE(std::ranges::equal(halves, floats, is_same_value));

  for (std::size_t at = 1; at < halves.size(); ++at) {
    const float tie = floats[at - 1] / 2 + floats[at] / 2;
    floats.insert(floats.end(), {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, INFINITY)});
  }
  floats.insert(floats.begin(), {65520.0F, std::numeric_limits<float>::max(),
                                 std::bit_cast<float>(0x7f800001U), std::bit_cast<float>(~0U)});
  halves.resize(floats.size());
  kernels.store(pointer_to(floats), pointer_to(halves), {{{}, {}, {std::ssize(floats), 1, 1}}});
  for (std::size_t at = 0; at < floats.size(); ++at) {
    ASSERT_TRUE(is_same_value(halves[at], Half(floats[at]))) << floats[at];
  }
}

TEST_P(CpuKernels, VectorsConvertAsScalarsDo) {
  expect_scalar_conversions<Float16>(DType::f16);
  expect_scalar_conversions<BFloat16>(DType::bf16);
}

TEST_P(CpuKernels, DoublesPastTheRangeOfAFloatBecomeInfinite) {
  std::vector<double> doubles;
  std::vector<float> expected;
  for (int copy = 0; copy < 8; ++copy) {
    doubles.insert(doubles.end(), {HUGE_VAL, -HUGE_VAL, 1e300, -4e38, NAN, 0.5});
    expected.insert(expected.end(), {INFINITY, -INFINITY, INFINITY, -INFINITY, NAN, 0.5F});
  }
  std::vector<float> floats(doubles.size());
  cpu::move_kernels(DType::f32, DType::f64)
      .store(pointer_to(doubles), pointer_to(floats), {{{}, {}, {std::ssize(doubles), 1, 1}}});
  EXPECT_TRUE(std::ranges::equal(floats, expected, is_same_value));
}

TEST_P(CpuKernels, ActivationsHoldOverTheWholeRange) {
  std::vector<float> inputs{NAN, INFINITY, -INFINITY, 3e38F, -3e38F, 1e-30F, -1e-30F, 0};
  for (int step = -4000; step < 4088; ++step) inputs.push_back(float(step) / 32);
  for (std::size_t number = 0; number < std::size(activation_names); ++number) {
    const Epilogue function{.activation = static_cast<Activation>(number), .slope = 0.3};
    std::vector<float> results = inputs;
    cpu::finish_kernel(DType::f32)({pointer_to(results), {}, {}, function},
                                   {{{}, {}, {std::ssize(results), 0, 1}}});
    for (std::size_t at = 0; at < inputs.size(); ++at) {
      const double expected = cpu::activate<double>(function, inputs[at]);
      // Far out in its tail, the rounding of the exponent counts many times.
      const bool is_tail = function.activation == Activation::gelu_tanh && inputs[at] < -4;
      const bool is_near =
          std::abs(results[at] - expected) <= (is_tail ? 2e-5 : 2e-6) * std::abs(expected) + 1e-30;
      ASSERT_TRUE(is_near || is_same_value(results[at], float(expected)))
          << activation_names[number] << " of " << inputs[at] << " is " << results[at] << ", not "
          << expected;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, CpuKernels, OnSimdTarget::all(), OnSimdTarget::name_of);

}  // namespace
}  // namespace faltung::test
