// What each device makes of a streaming operation, and what their plans share.
#pragma once

#include <functional>
#include <span>

#include "algorithm/fold_geometry.hpp"
#include "faltung/streaming.hpp"

namespace faltung {

using Addresses = std::span<const void* const>;

struct StreamingPass {
  std::size_t workspace_bytes = 0;
  /// The addresses have been checked.
  std::function<void(Addresses addresses, void* workspace, Stream stream)> run;
};

/// These take valid operations. Their results have no addresses yet.
FoldGeometry fold_geometry_of(const Folding& folding);
FoldTerm fold_term_of(const ChannelTerm& term);
Coefficients coefficients_of(const std::optional<TensorDesc>& desc);

}  // namespace faltung
