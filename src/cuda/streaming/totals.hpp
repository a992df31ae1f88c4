// The host side of totals.cuh.
#pragma once

#include "cuda/runtime/gpu.hpp"
#include "cuda/streaming/arguments.hpp"
#include "faltung/problem.hpp"

namespace faltung::cuda {

/// A kernel leaves moments for each image, channel and slot. Unless each sample has results of its
/// own, its images may be any parts of the batch.
struct MomentLayout {
  Index images;
  Index channels;
  Index slots;
  /// Of the whole batch.
  double pixels;
};

class MomentTotals {
 public:
  /// `groups` is as in ImageStatistics. The first results are written in `dtype`.
  MomentTotals(Gpu& gpu, const MomentLayout& layout, Index groups, TotalKind kind,
               DType dtype = DType::f32, double epsilon = 0);

  std::size_t moment_bytes() const { return moment_bytes_; }
  MomentArray array_at(void* memory) const {
    return {static_cast<Moments*>(memory), array_.image_stride, array_.channel_stride};
  }

  /// It follows the kernel that writes the moments. Any of the results may be null.
  void write(const MomentArray& moments, void* first, void* second, Stream stream,
             GroupStatistics* statistics = nullptr) const;
  /// To the side outputs of a block.
  void write(const MomentArray& moments, const Tensors& tensors, Stream stream) const;

 private:
  TotalArguments arguments_{};
  MomentArray array_;
  std::size_t moment_bytes_;
  Index blocks_;
  Kernel kernel_;
};

}  // namespace faltung::cuda
