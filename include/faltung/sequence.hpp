// Layers that each read the one before, run on a CPU a few rows at a time. The tensors between them
// never leave a core's cache, and the threads meet only at the end.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "faltung/problem.hpp"

#pragma GCC visibility push(default)
namespace faltung {

struct SequenceTensors {
  const void* x = nullptr;
  /// For each layer, and null for one that has none.
  std::span<const void* const> biases = {};
  /// What the last layer's beta multiplies, with the layout of `out`. It may be `x` or `out`.
  const void* residual = nullptr;
  void* out = nullptr;
};

/// Cheap to copy and safe to share between threads. It runs the kernels of `indirect`, and needs no
/// engine. It uses as many threads as the caller had when it was made, at most.
class Sequence {
 public:
  /// Takes forward passes in f32 on two axes, with packed nhwc images. A first one of up to four
  /// channels may be nchw, if `indirect` takes it. Throws InvalidArgument.
  explicit Sequence(std::vector<Problem> layers);

  /// Whether it takes the layers, and is likely to be faster than a plan for each.
  static bool gains(const std::vector<Problem>& layers);

  std::size_t workspace_bytes() const;
  /// A sequence that has a packed copy of that layer's filter. A run needs all of them.
  Sequence with_filter(std::size_t layer, const void* w) const;
  /// `workspace` has workspace_bytes(), aligned to 64.
  void run(const SequenceTensors& tensors, void* workspace) const;

 private:
  class [[gnu::visibility("hidden")]] State;
  std::shared_ptr<const State> state_;
  std::vector<std::shared_ptr<void>> filters_;
};

}  // namespace faltung
#pragma GCC visibility pop
