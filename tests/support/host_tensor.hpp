// A tensor's values in logical order, and the same tensor laid out in guarded device memory.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "faltung/tensor.hpp"
#include "runtime/backend.hpp"

namespace faltung::test {

/// Row-major over the logical axes.
using Values = std::vector<double>;

/// The value that `dtype` stores for `value`.
double round_to(DType dtype, double value);

/// Memory that exposes stray accesses. Every byte outside the tensor's elements is part of a NaN,
/// so a stray read spoils a result and a stray write shows in untouched_outside(). On the host it
/// also borders an unmapped page; on a GPU it ends there with its allocation, for the sanitizer.
class GuardedTensor {
 public:
  enum class Edge : std::uint8_t { start, end };

  /// Empty `values` leave the elements NaN. Elements that share an address take the last value.
  GuardedTensor(Backend& backend, const TensorDesc& desc, const Values& values, Edge edge);

  void* data() const { return memory_.get() + origin_; }
  Values values() const;
  bool untouched_outside() const;

 private:
  std::vector<std::byte> download() const;
  void for_each_address(const std::function<void(std::size_t number, std::size_t at)>& visit) const;

  Backend& backend_;
  TensorDesc desc_;
  std::size_t origin_ = 0;
  std::size_t size_ = 0;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace faltung::test
