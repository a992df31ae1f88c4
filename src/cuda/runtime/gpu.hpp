// What our own GPU algorithms see of a GPU: its size, and a way to turn source into a kernel. They
// never call the driver, so they can be planned and compiled on a machine without one.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "cuda/device/tma.hpp"
#include "cuda/runtime/limits.hpp"
#include "faltung/device.hpp"

namespace faltung::cuda {

/// A kernel is an instance of a function template that takes one struct of arguments.
struct KernelSpec {
  /// Under cuda/.
  std::string_view header;
  /// Such as "copy<float, 3>".
  std::string function;
  std::string_view arguments_type;
  int threads;
  /// Caps the registers, so that this many blocks fit one multiprocessor.
  int resident_blocks = 1;
  /// Dynamic shared memory. It must follow from `function`.
  int shared_bytes = 0;
  /// A kernel may start before the one ahead of it has ended, and as a rule first waits for that.
  /// One that waits itself and reads anything before must follow a kernel of its own plan, or else
  /// not start early.
  bool waits_itself = false;
  bool starts_early = true;
};

std::string source_of(const KernelSpec& spec);

using Kernel = std::function<void(std::int64_t blocks, const void* arguments, Stream stream)>;

/// A tensor as contiguous rows, of which TMA brings `rows` at a time.
struct TileSpec {
  int element_bytes;
  int rows;
  bool has_one_row_axis;
  std::int64_t origin_bytes;
  /// The length of a row, then the axes that count the rows, the fastest first.
  std::array<std::uint64_t, 4> extents;
  /// In bytes.
  std::array<std::uint64_t, 3> row_strides;
};

using TensorMapper = std::function<TensorMap(const void* data)>;

class Gpu {
 public:
  static constexpr std::int64_t most_blocks = (std::int64_t{1} << 31) - 1;

  virtual ~Gpu() = default;
  virtual GpuLimits limits() const = 0;
  /// Compiles on first use, unless NoCompiling holds; any thread may call it. Throws Error.
  virtual Kernel load(const KernelSpec& spec) = 0;
  /// From sm_90 on. Throws Error.
  virtual TensorMapper mapper_for(const TileSpec& spec) = 0;
};

}  // namespace faltung::cuda
