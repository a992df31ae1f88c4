#include "faltung/tensor.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "problem/checked.hpp"

namespace faltung {

std::size_t size_of(DType dtype) {
  if (dtype == DType::f64) return 8;
  return dtype == DType::f32 ? 4 : 2;
}

Dims::Dims(std::initializer_list<std::int64_t> values) {
  for (const std::int64_t value : values) push_back(value);
}

void Dims::push_back(std::int64_t value) {
  if (size_ == capacity) reject("got more than {} axes, expected at most {}", capacity, capacity);
  values_[size_++] = value;
}

std::string to_string(const Dims& dims) {
  return fmt::format("{}", fmt::join(dims.begin(), dims.end(), "x"));
}

std::int64_t TensorDesc::element_count() const {
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count = checked_mul(count, size);
  return count;
}

bool TensorDesc::operator==(const TensorDesc& other) const {
  if (dtype != other.dtype || shape != other.shape || alignment != other.alignment) return false;
  if (std::ranges::find(shape, 0) != shape.end()) return true;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != other.strides[axis]) return false;
  }
  return true;
}

}  // namespace faltung
