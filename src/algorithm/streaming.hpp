// What each device makes of a streaming operation, and what their plans share.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "algorithm/fold_geometry.hpp"
#include "algorithm/norm_terms.hpp"
#include "faltung/streaming.hpp"

namespace faltung {

using Addresses = std::span<const void* const>;

struct StreamingPass {
  std::size_t workspace_bytes = 0;
  /// The addresses have been checked.
  std::function<void(Addresses addresses, void* workspace, Stream stream)> run;
};

/// An ImageMap's addresses by their roles, and null for what it has not.
struct MapAddresses {
  MapAddresses(const ImageMap& map, Addresses addresses);

  const void* x;
  const void* x2;
  const void* scale;
  const void* shift;
  std::array<const void*, ImageMap::most_addends> addends{};
  void* y;
};

/// A NormPass's addresses by their slots, and null for what it has not.
std::array<void*, NormPass::slots> addresses_by_slot(const NormPass& pass, Addresses addresses);

/// The shape of x, with the batch as one long image unless an operand tells the samples apart.
Dims walked_shape_of(const NormPass& pass);

NormGeometry norm_geometry_of(const Dims& shape, Index groups);
NormTableArguments arguments_for(const NormTable& table, Addresses addresses);
NormGradientArguments arguments_for(const NormGradientTerms& terms, Addresses addresses);

/// The same pixels, as one image.
inline Dims as_one_image(const TensorDesc& x) {
  return {1, x.shape[1], x.element_count() / x.shape[1]};
}

/// Whether each element of y follows from the same one of x alone.
bool is_elementwise(const ImageMap& map);

inline DType folded_type_of(const Folding& folding) {
  return (folding.leaves_filter ? folding.w : folding.folded).dtype;
}

/// These take valid operations. Their results have no addresses yet.
FoldGeometry fold_geometry_of(const Folding& folding);
FoldTerm fold_term_of(const ChannelTerm& term);
Coefficients coefficients_of(const std::optional<TensorDesc>& desc);

}  // namespace faltung
