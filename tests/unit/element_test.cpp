#include "problem/element.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace faltung {
namespace {

template <class Half>
float value_of(unsigned bits) {
  return std::bit_cast<Half>(static_cast<std::uint16_t>(bits));
}

template <class Half>
void expect_nearest_even(unsigned infinity_bits) {
  for (unsigned bits = 0; bits < infinity_bits; ++bits) {
    const float value = value_of<Half>(bits);
    const float step = bits + 1 < infinity_bits ? value_of<Half>(bits + 1) - value
                                                : value - value_of<Half>(bits - 1);
    const float tie = value + step / 2;
    ASSERT_EQ(Half(value).bits, bits);
    ASSERT_EQ(Half(-value).bits, bits | 0x8000U);
    ASSERT_EQ(Half(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(Half(tie).bits, bits + bits % 2);
    ASSERT_EQ(Half(std::nextafter(tie, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(value_of<Half>(infinity_bits), INFINITY);
  EXPECT_EQ(Half(INFINITY).bits, infinity_bits);
  EXPECT_TRUE(std::isnan(float(Half(std::bit_cast<float>(0x7f800001U)))));
}

TEST(Element, Float16) {
  EXPECT_EQ(value_of<Float16>(0x3c00), 1);
  EXPECT_EQ(value_of<Float16>(0x0001), 0x1p-24);
  EXPECT_EQ(value_of<Float16>(0xfbff), -65504);
  expect_nearest_even<Float16>(0x7c00);
}

TEST(Element, BFloat16) {
  EXPECT_EQ(value_of<BFloat16>(0xc040), -3);
  expect_nearest_even<BFloat16>(0x7f80);
}

}  // namespace
}  // namespace faltung
