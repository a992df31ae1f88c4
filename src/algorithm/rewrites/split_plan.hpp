// A plan for most of a block, with passes of its own before and after it.
#pragma once

#include <algorithm>
#include <array>
#include <functional>

#include "algorithm/algorithm.hpp"
#include "algorithm/streaming.hpp"
#include "problem/checked.hpp"
#include "runtime/backend.hpp"

namespace faltung {

class SplitPlan final : public Executable {
 public:
  /// Gives the tensors for the rest.
  using Before = std::function<Tensors(Tensors tensors, std::byte* workspace, Stream stream)>;
  using After = std::function<void(const Tensors& tensors, std::byte* workspace, Stream stream)>;

  explicit SplitPlan(ExecutablePtr rest)
      : takes_residual(rest->reads_residual()),
        rest_(std::move(rest)),
        bytes_(Index(rest_->workspace_bytes())) {}

  /// Both give an offset in the workspace.
  Index reserve(std::size_t bytes) {
    if (bytes == 0) return 0;
    const auto offset = round_up<Index>(bytes_, Backend::allocation_alignment);
    bytes_ = checked_add(offset, Index(bytes));
    return offset;
  }
  Index reserve(const TensorDesc& packed) {
    return reserve(checked_mul(packed.element_count(), Index(size_of(packed.dtype))));
  }

  std::size_t workspace_bytes() const override { return bytes_; }
  std::size_t prepared_bytes() const override { return rest_->prepared_bytes(); }
  bool reads_residual() const override { return takes_residual; }

  void prepare(const void* w, void* prepared, void* workspace, Stream stream) const override {
    rest_->prepare(w, prepared, workspace, stream);
  }
  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    run_with(&Executable::run, tensors, static_cast<std::byte*>(workspace), stream);
  }
  void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const override {
    run_with(&Executable::run_prepared, tensors, static_cast<std::byte*>(workspace), stream);
  }

  Before before;
  After after;
  bool takes_residual;

 private:
  void run_with(decltype(&Executable::run) run_rest, const Tensors& tensors, std::byte* workspace,
                Stream stream) const {
    (*rest_.*run_rest)(before ? before(tensors, workspace, stream) : tensors, workspace, stream);
    if (after) after(tensors, workspace, stream);
  }

  ExecutablePtr rest_;
  Index bytes_;
};

/// Runs a pass on those of the addresses that are not null.
template <class... Pointers>
void run_pass_in(void* workspace, const StreamingPass& pass, Stream stream, Pointers... pointers) {
  std::array<const void*, sizeof...(pointers)> addresses{pointers...};
  const auto count = addresses.size() - std::ranges::remove(addresses, nullptr).size();
  pass.run({addresses.data(), count}, workspace, stream);
}

/// The same for one that needs no workspace.
template <class... Pointers>
void run_pass(const StreamingPass& pass, Stream stream, Pointers... pointers) {
  run_pass_in(nullptr, pass, stream, pointers...);
}

}  // namespace faltung
