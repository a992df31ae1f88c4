// Shapes that have broken other libraries, on every algorithm that accepts them.
#include <fmt/core.h>

#include "conformance/harness.hpp"
#include "cpu/cpu.hpp"
#include "faltung/faltung.hpp"
#include "support/devices.hpp"

namespace faltung::test {
namespace {

cuda::OpenDevice open_any(Device device) {
  if (device == Device::cpu()) return {cpu::make_backend(), cpu::make_registry()};
  return cuda::open_device(0, compiled_kernels());
}

class HardShapes : public OnEachDevice {
 protected:
  static void check_in_full(std::string_view list) {
    auto [backend, registry] = open_any(GetParam());
    Harness harness(*backend, std::move(registry));
    const std::vector<Layer> layers = parse_layers(list);
    for (const Layer& layer : layers) harness.check(layer.problem, 0);
    EXPECT_GE(harness.runs_of("simple"), layers.size());
  }
};

TEST_P(HardShapes, ABatchPastTheLimitOfAGridsAxis) {
  check_in_full("x=65537x2x4 w=1x2x2 stride=2 dtype=f16");
}

TEST_P(HardShapes, OneInputChannelLeavesTheLayoutOpen) {
  check_in_full("x=1x1x100x100 w=64x1x3x3 filter=ohwi\nx=1x1x100x100 w=64x1x3x3 layout=nhwc");
}

TEST_P(HardShapes, AFilterWithItsFirstTwoAxesSwapped) {
  check_in_full("x=2x16x9x9 w=24x16x3x3 w_strides=9x216x3x1 dtype=bf16");
}

TEST_P(HardShapes, OddChannelsAndAnEvenFilterInHalfPrecision) {
  check_in_full("backward_data x=1x90x16x30 w=45x90x2x2 stride=2 pad=1 dtype=f16 layout=nhwc");
}

TEST_P(HardShapes, TensorsThatStartOneElementIntoTheirBuffers) {
  const std::string layer = "x=2x16x8x8 w=16x16x3x3 pad=1 dtype=f16 layout=nhwc";
  check_in_full(fmt::format("{0} x_align=2\n{0} w_align=2\n{0} y_align=2", layer));
}

TEST_P(HardShapes, TransposedWithOutputPadding) {
  check_in_full("transposed x=1x16x7x7 w=16x3x3x3 stride=2 pad=1 output_padding=1");
}

TEST_P(HardShapes, SamePaddingAtStrideTwoInThreeDimensions) {
  check_in_full("x=1x1x8x6x3 w=1x1x3x3x3 stride=2 pad=same");
}

INSTANTIATE_TEST_SUITE_P(On, HardShapes, OnEachDevice::all(), OnEachDevice::name_of);

// These take minutes and up to 20 GB, so only `make test-huge` runs them.
class Shapes : public OnEachDevice {
 protected:
  static void check_by_sample(std::string_view list) {
    auto [backend, registry] = open_any(GetParam());
    Harness harness(*backend, std::move(registry));
    for (const Layer& layer : parse_layers(list)) harness.check_by_sample(layer.problem, 0);
  }
};

TEST_P(Shapes, DISABLED_PastTwoToThe31Elements) {
  check_by_sample(
      "x=64x128x513x513 w=128x128x3x3 stride=2 dtype=bf16\n"
      "x=64x128x513x513 w=128x1x3x3 groups=128 stride=2 dtype=bf16 layout=nhwc");
}

TEST_P(Shapes, DISABLED_PastTwoToThe31BytesAlone) {
  check_by_sample(
      "x=64x32x513x513 w=8x8x3x3 groups=4\nx=32x64x513x513 w=64x1x1x9 groups=64 dtype=f16 "
      "pad=0x256");
}

TEST_P(Shapes, DISABLED_OneVolumePastTwoToThe31Elements) {
  check_by_sample("x=1x1x1300x1300x1300 w=1x1x2x2x2 stride=2 dtype=bf16");
}

TEST_P(Shapes, DISABLED_LargeFormsOfTheHardShapes) {
  check_by_sample(
      "x=65537x4x32x32 w=1x4x16x16 stride=3\n"
      "backward_data x=1x90x256x480 w=45x90x2x2 stride=2 pad=1 dtype=f16 layout=nhwc\n"
      "x=3x768x16x16 w=1x768x209x209 pad=208");
}

// At these lengths a plain chain of additions in f32 would break the bound.
TEST_P(Shapes, DISABLED_LongSums) {
  check_by_sample(
      "backward_filter x=1x1x67108864 w=1x1x16\n"
      "backward_filter x=64x8x1024x1024 w=8x1x3x3 groups=8 layout=nhwc\n"
      "backward_bias x=64x2x1024x1024 w=2x2x1x1\n"
      "forward x=1x8x383x383 w=8x1x380x380 groups=8 layout=nhwc\n"
      "forward x=1x16000x32x32 w=1x16000x29x29");
}

INSTANTIATE_TEST_SUITE_P(Huge, Shapes, OnEachDevice::all(), OnEachDevice::name_of);

}  // namespace
}  // namespace faltung::test
