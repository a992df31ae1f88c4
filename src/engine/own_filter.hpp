// A plan together with its own filter, in the form that it reads fastest.
#pragma once

#include <optional>

#include "algorithm/algorithm.hpp"
#include "runtime/memory.hpp"

namespace faltung {

/// It keeps the strides, which may be negative.
class FilterCopy {
 public:
  FilterCopy(Backend& backend, const TensorDesc& desc, const void* w, Stream stream);

  const void* data() const { return memory_.data() + origin_; }

 private:
  Memory memory_;
  std::int64_t origin_ = 0;
};

class OwnFilter final : public Executable {
 public:
  /// Returns once `stream` has read `w`. `workspace` is that of `plan`. Throws OutOfMemory.
  OwnFilter(Backend& backend, ExecutablePtr plan, const TensorDesc& desc, const void* w,
            void* workspace, Stream stream);

  std::size_t workspace_bytes() const override { return plan_->workspace_bytes(); }
  bool reads_residual() const override { return plan_->reads_residual(); }
  /// `tensors.w` does not count.
  void run(const Tensors& tensors, void* workspace, Stream stream) const override;

 private:
  ExecutablePtr plan_;
  Memory prepared_;
  std::optional<FilterCopy> copy_;
};

}  // namespace faltung
