// The host side of totals.cuh.
#pragma once

#include "cuda/runtime/gpu.hpp"
#include "cuda/streaming/arguments.hpp"
#include "faltung/tensor.hpp"

namespace faltung::cuda {

/// Moments lie by image, channel and slot.
struct MomentLayout {
  Index images;
  Index channels;
  Index slots;
  /// Of one image.
  double pixels;
};

class MomentTotals {
 public:
  /// `groups` is as in ImageStatistics. The means are written in `dtype`.
  MomentTotals(Gpu& gpu, const MomentLayout& layout, Index groups, DType dtype, double epsilon = 0);

  std::size_t moment_bytes() const { return moment_bytes_; }
  Index results() const { return arguments_.results; }
  /// It follows the kernel that writes the moments. Any of the results may be null.
  void write(const Moments* moments, void* means, void* variances, Stream stream,
             GroupStatistics* statistics = nullptr) const;

 private:
  TotalArguments arguments_{};
  std::size_t moment_bytes_;
  Index blocks_;
  Kernel kernel_;
};

}  // namespace faltung::cuda
