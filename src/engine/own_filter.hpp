// A plan together with its own filter, in the form that it reads fastest.
#pragma once

#include "algorithm/algorithm.hpp"
#include "runtime/memory.hpp"

namespace faltung {

class OwnFilter final : public Executable {
 public:
  /// Returns once `stream` has read `w`. `workspace` is that of `plan`. Throws OutOfMemory.
  OwnFilter(Backend& backend, ExecutablePtr plan, const TensorDesc& desc, const void* w,
            void* workspace, Stream stream);

  std::size_t workspace_bytes() const override { return plan_->workspace_bytes(); }
  /// `tensors.w` does not count.
  void run(const Tensors& tensors, void* workspace, Stream stream) const override;

 private:
  ExecutablePtr plan_;
  Memory memory_;
  std::int64_t origin_ = 0;
};

}  // namespace faltung
