// What we call in PyTorch's library. It is looked up at run time, so that one build serves every
// release of PyTorch and needs none to compile. Nothing here needs the GIL.
#pragma once

#include <fmt/format.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "faltung/faltung.hpp"

namespace faltung::python::libtorch {

/// Call it before all else. Throws Error for a PyTorch that lacks one of the functions.
void open();

struct TensorInfo {
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;
  /// PyTorch's numbers.
  std::int32_t dtype = 0;
  std::int32_t device_type = 0;
  std::int32_t device_index = 0;
  void* address = nullptr;

  bool is_on_cpu() const;
  bool is_misaligned() const;
};

/// A reference to a tensor, or to none.
class Tensor {
 public:
  Tensor() = default;
  /// Takes over a handle of the C interface.
  explicit Tensor(void* handle);
  /// Over memory that it does not own.
  Tensor(void* address, const TensorDesc& desc, Device device);
  /// With memory for the device's current stream. Throws what PyTorch throws.
  Tensor(const TensorDesc& desc, Device device);

  explicit operator bool() const { return handle_ != nullptr; }
  void* handle() const { return handle_.get(); }
  /// A handle for the caller to own, also if there is no tensor.
  void* release();

  /// It lasts while the tensor is unchanged.
  TensorInfo info() const;
  Tensor alias() const;
  Tensor clone() const;
  void assign(const Tensor& from) const;
  void* address() const;

 private:
  struct Delete {
    void operator()(void* handle) const;
  };

  std::unique_ptr<void, Delete> handle_;
};

/// Both operators have up to three tensors as inputs, and as results.
inline constexpr std::size_t most_tensors = 3;
using Results = std::array<Tensor, most_tensors>;
using Mask = std::array<bool, most_tensors>;

/// The values of a list, without an allocation for those of a convolution.
using List = fmt::basic_memory_buffer<std::int64_t, 3>;

inline List list_of(std::span<const std::int64_t> values) {
  List list;
  list.append(values.data(), values.data() + values.size());
  return list;
}

/// Of aten::convolution, or with a mask of aten::convolution_backward.
struct Arguments {
  /// x, w and the bias, or dy, x and w.
  std::array<Tensor, most_tensors> tensors;
  List stride = List();
  List padding = List();
  List dilation = List();
  bool transposed = false;
  List output_padding = List();
  std::int64_t groups = 1;
  std::optional<Mask> mask = {};
  std::optional<List> bias_sizes = {};
};

/// PyTorch's own kernel. Throws what PyTorch throws.
Results own_kernel(const Arguments& arguments);

/// The user's settings that a convolution of such a tensor depends on, as one number.
std::int64_t switches_for(const TensorInfo& tensor);
/// By TorchScript, on this thread.
bool is_tracing();
bool is_profiling();

/// Shares 0 to `count` among PyTorch's threads, in ranges of `grain` or more.
void parallel_for(std::int64_t count, std::int64_t grain,
                  std::function<void(std::int64_t begin, std::int64_t end)> work);

/// Makes `kernel` that of both operators on the CPU and on CUDA, for as long as the result lasts.
std::shared_ptr<void> replace_kernels(Results (*kernel)(Arguments& arguments));

}  // namespace faltung::python::libtorch
