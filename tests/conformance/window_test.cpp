// The window contract on layers large enough for several tiles of every algorithm, where random
// problems seldom have channels or taps enough to pass a guard.
#include <fmt/core.h>

#include "conformance/harness.hpp"
#include "cpu/cpu.hpp"
#include "support/devices.hpp"

namespace faltung::test {
namespace {

constexpr std::array passes{"forward", "backward_data", "backward_filter"};

void check_transforms(std::uint64_t first_seed, int count) {
  const auto backend = cpu::make_backend();
  Registry registry = cpu::make_registry();
  std::erase_if(registry,
                [](const auto& one) { return one->name() != "winograd" && one->name() != "fft"; });
  Harness harness(*backend, std::move(registry), Coverage::all);
  const std::array layers{"x=2x48x14x18 w=24x48x3x3 pad=1",
                          "x=1x136x9x9 w=16x136x3x3 pad=1 beta=0.5",
                          "x=1x32x150 w=24x32x3 pad=2:0 dilation=2",
                          "x=1x16x4x10x10 w=16x16x3x3x3 pad=1",
                          "x=1x32x400 w=16x32x7 pad=causal dilation=3",
                          "x=1x12x20x20 w=8x12x7x7 pad=3 flip=1",
                          "x=1x1x3000 w=1x1x200 pad=causal",
                          "x=1x10x32x32 w=10x1x13x13 groups=10 pad=6 beta=1"};
  const std::array kinds{"", "layout=nhwc", "", "dtype=f64", "layout=nhwc", "dtype=bf16", ""};
  for (std::uint64_t seed = first_seed; seed < first_seed + count; ++seed) {
    harness.check(
        Problem::parse(fmt::format("{} {} {}", passes.at(seed % passes.size()),
                                   layers.at(seed % layers.size()), kinds.at(seed % kinds.size()))),
        8 * seed);
  }
  for (const char* name : {"winograd", "fft"}) EXPECT_GE(harness.runs_of(name), count / 2) << name;
}

TEST(CpuConformance, GuardsOfTransformsOnLongSums) { check_transforms(0, 24); }

class Round : public testing::TestWithParam<int> {};

TEST_P(Round, DISABLED_OfGuardsOfTransforms) {
  check_transforms(std::uint64_t{168} * GetParam(), 168);
}

INSTANTIATE_TEST_SUITE_P(Huge, Round, testing::Range(1, 9));

class LongSums : public OnEachDevice {};

// Equal terms all round one way, so their error grows with the length of a chain, not with its
// root.
TEST_P(LongSums, OfEqualTermsKeepTheBound) {
  cuda::OpenDevice device{cpu::make_backend(), cpu::make_registry()};
  if (GetParam() != Device::cpu()) device = cuda::open_device(0, compiled_kernels());
  Harness harness(*device.backend, std::move(device.registry));
  for (const char* text :
       {"forward x=1x2x16400 w=2x1x16384 groups=2",
        "forward x=1x4x44x44 w=4x1x41x41 groups=4 layout=nhwc", "forward x=1x4000x4x5 w=2x4000x3x3",
        "backward_filter x=2x1x150000 w=1x1x3", "backward_filter x=2x2x150000 w=2x2x1 dtype=f64"}) {
    // Its turn is that of Data::level.
    harness.check(Problem::parse(text), 2);
  }
  EXPECT_GT(harness.runs_of("depthwise"), 1);
}

INSTANTIATE_TEST_SUITE_P(On, LongSums, OnEachDevice::all(), OnEachDevice::name_of);

TEST(CpuConformance, DotProductsOfUpToMillionsOfTerms) {
  const auto backend = cpu::make_backend();
  Registry registry = cpu::make_registry();
  std::erase_if(registry, [](const auto& one) { return one->name() != "indirect"; });
  Harness harness(*backend, std::move(registry));
  for (const char* text : {"forward x=1x2000000x1 w=1x2000000x1",
                           "forward x=2x9000x5x9 w=2x9000x7x9 pad=1x4 stride=5 bias=1 beta=1",
                           "backward_data x=1x2x2 w=300001x2x2 pad=1 layout=nhwc"}) {
    const auto before = harness.runs_of("indirect");
    // Its turn is that of Data::level.
    harness.check(Problem::parse(text), 2);
    EXPECT_GT(harness.runs_of("indirect"), before) << text;
  }
}

}  // namespace
}  // namespace faltung::test
