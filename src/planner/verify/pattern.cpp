#include "planner/verify/pattern.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "problem/element.hpp"

namespace faltung {
namespace {

constexpr std::array<std::int64_t, operand_count> periods{
    65521, 65519, 65497, 65479, 65449, 65447, 65437, 65423, 65419, 65413,
    65407, 65393, 65381, 65371, 65357, 65353, 65327, 65323, 65309, 65293};

void repeat(Backend& backend, const std::vector<std::byte>& block, std::byte* memory,
            std::size_t bytes) {
  backend.copy(memory, block.data(), std::min(bytes, block.size()), backend.own_stream());
  for (std::size_t filled = block.size(); filled < bytes; filled *= 2) {
    backend.copy(memory + filled, memory, std::min(filled, bytes - filled), backend.own_stream());
  }
}

}  // namespace

Pattern::Pattern(DType dtype, std::vector<double> values)
    : values_(std::move(values)), bytes_(values_.size() * size_of(dtype)) {
  visit_element(dtype, [&]<class Element>(Element) {
    for (std::size_t index = 0; index < values_.size(); ++index) {
      const auto element = narrow_to<Element>(values_[index]);
      std::memcpy(&bytes_[index * sizeof element], &element, sizeof element);
      values_[index] = element;
    }
  });
}

Pattern Pattern::random(DType dtype, Operand operand, std::int64_t elements, std::uint64_t seed) {
  const auto index = static_cast<std::size_t>(operand);
  std::mt19937_64 generator(seed * 4 + index % 4 + (index / 4 << 48U));
  std::vector<double> values(std::min(elements, periods[index]));
  for (double& value : values) value = static_cast<double>(generator() >> 11U) * 0x1p-52 - 1;
  return {dtype, std::move(values)};
}

Pattern Pattern::integers(DType dtype, Operand operand, std::int64_t elements, std::uint64_t seed,
                          double largest) {
  std::vector<double> values = random(DType::f64, operand, elements, seed).values_;
  for (double& value : values) value = std::round(value * largest);
  return {dtype, std::move(values)};
}

Pattern Pattern::typical(DType dtype, Operand operand, std::int64_t elements, std::uint64_t seed) {
  std::vector<double> values = random(DType::f64, operand, elements, seed).values_;
  for (double& value : values) {
    // The logistic distribution's quantile.
    value = std::log((1 + value + 0x1p-20) / (1 - value)) / 8;
    if (operand == Operand::x) value = std::max(value, 0.0);
  }
  return {dtype, std::move(values)};
}

Pattern Pattern::constant(DType dtype, std::int64_t elements, double value) {
  return {dtype, std::vector(std::min(elements, periods[0]), value)};
}

Pattern Pattern::not_a_number(DType dtype, std::int64_t elements) {
  return constant(dtype, elements, std::numeric_limits<double>::quiet_NaN());
}

void Pattern::fill(Backend& backend, std::byte* memory, std::size_t bytes) const {
  repeat(backend, bytes_, memory, bytes);
}

void poison(Backend& backend, std::byte* memory, std::size_t bytes) {
  repeat(backend, std::vector(std::min<std::size_t>(bytes, 1U << 16U), std::byte{0xff}), memory,
         bytes);
}

}  // namespace faltung
