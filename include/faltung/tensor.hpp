// Descriptions and views of tensors. Faltung never owns the caller's data.
//
// Axes always come in one logical order, whatever the order in memory: batch, channels, space for
// an image, and output channels, input channels per group, space for a filter.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "faltung/device.hpp"

#pragma GCC visibility push(default)
namespace faltung {

enum class DType : std::uint8_t { f64, f32, f16, bf16 };

std::size_t size_of(DType dtype);
std::string_view to_string(DType dtype);

/// Up to five integers, one per axis, held without allocation.
class Dims {
 public:
  static constexpr int capacity = 5;

  constexpr Dims() = default;
  constexpr Dims(std::int64_t value) : values_{value}, size_(1) {}
  Dims(std::initializer_list<std::int64_t> values);

  void push_back(std::int64_t value);
  int size() const { return size_; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }

  bool operator==(const Dims&) const = default;

 private:
  std::array<std::int64_t, capacity> values_{};
  int size_ = 0;
};

/// "8x64x56x56"
std::string to_string(const Dims& dims);

/// Orders of axes in memory. The names are the 2-D ones and serve 1-D and 3-D too.
enum class Layout : std::uint8_t { nchw, nhwc, oihw, ohwi, hwio };

struct TensorDesc {
  static constexpr int full_alignment = 16;

  DType dtype = DType::f32;
  Dims shape;
  /// In elements. Any value serves: zero broadcasts an input, a negative one walks backwards.
  Dims strides;
  /// A power of two, in bytes, that divides the address of the first element.
  int alignment = full_alignment;

  /// A tensor without gaps. `shape` is in logical order for every layout.
  static TensorDesc packed(DType dtype, const Dims& shape, Layout layout = Layout::nchw);

  std::int64_t element_count() const;

  /// Strides that address nothing, as on an axis of size 1, do not count.
  bool operator==(const TensorDesc& other) const;
};

/// A tensor that Faltung reads. `data` points at the element whose indices are all zero.
struct TensorView {
  TensorView(const void* data, const TensorDesc& desc, Device device = Device::cpu())
      : data(data), desc(desc), device(device) {}

  const void* data;
  TensorDesc desc;
  Device device;
};

/// A tensor that Faltung may write.
struct Tensor {
  Tensor(void* data, const TensorDesc& desc, Device device = Device::cpu())
      : data(data), desc(desc), device(device) {}
  operator TensorView() const { return {data, desc, device}; }

  void* data;
  TensorDesc desc;
  Device device;
};

}  // namespace faltung
#pragma GCC visibility pop
