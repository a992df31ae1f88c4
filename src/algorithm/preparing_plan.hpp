// A plan whose run is its two halves in a row, so that checking the run checks both.
#pragma once

#include "algorithm/algorithm.hpp"

namespace faltung {

class PreparingPlan : public Executable {
 public:
  void run(const Tensors& tensors, void* workspace, Stream stream) const final {
    Tensors rest = tensors;
    if (prepared_bytes() > 0) {
      prepare(tensors.w, workspace, workspace, stream);
      rest.w = workspace;
    }
    run_prepared(rest, workspace, stream);
  }

  /// The workspace starts with room for this many bytes, which both halves leave alone.
  std::size_t prepared_bytes() const override = 0;
  void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const override = 0;
};

}  // namespace faltung
