#include "problem/overlap.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <vector>

namespace faltung {
namespace {

TensorDesc random_view(std::mt19937& random) {
  TensorDesc desc;
  for (int axis = 0; axis < 3; ++axis) {
    desc.shape.push_back(static_cast<int>(random() % 4) + 1);
    desc.strides.push_back(static_cast<int>(random() % 41) - 20);
  }
  return desc;
}

std::set<std::int64_t> offsets_of(const TensorDesc& desc, std::int64_t origin) {
  std::set<std::int64_t> offsets;
  for (std::int64_t i = 0; i < desc.shape[0]; ++i) {
    for (std::int64_t j = 0; j < desc.shape[1]; ++j) {
      for (std::int64_t k = 0; k < desc.shape[2]; ++k) {
        offsets.insert(origin + i * desc.strides[0] + j * desc.strides[1] + k * desc.strides[2]);
      }
    }
  }
  return offsets;
}

TEST(Overlap, AgreesWithListingEveryAddress) {
  const std::vector<float> memory(1000);
  for (unsigned seed = 0; seed < 5000; ++seed) {
    std::mt19937 random(seed);
    const TensorDesc a = random_view(random);
    const TensorDesc b = random_view(random);
    const std::int64_t distance = static_cast<int>(random() % 61) - 30;
    const auto in_a = offsets_of(a, 0);
    const bool shared =
        std::ranges::any_of(offsets_of(b, distance), [&](auto at) { return in_a.contains(at); });
    ASSERT_EQ(overlaps_itself(a), std::ssize(in_a) < a.element_count()) << seed;
    ASSERT_EQ(overlap(&memory[500], a, &memory[500 + distance], b), shared) << seed;
  }
}

TEST(Overlap, ChannelSlicesOfOneLargeBufferAreApart) {
  const std::vector<float> memory(100);
  TensorDesc slice = TensorDesc::packed(DType::f32, {256, 96, 224, 224}, Layout::nhwc);
  slice.shape[1] = 32;
  EXPECT_FALSE(overlap(memory.data(), slice, &memory[32], slice));
  EXPECT_TRUE(overlap(memory.data(), slice, &memory[31], slice));
}

}  // namespace
}  // namespace faltung
