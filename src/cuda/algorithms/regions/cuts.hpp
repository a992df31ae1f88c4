// A layer of any taps as a few matrix products. It is cut where taps enter or leave the image, so
// no product meets padding. That saves much of the work of a wide dilation or a small image.
#pragma once

#include "cuda/algorithms/pointwise/matrices.hpp"

namespace faltung::cuda {

struct Regions {
  /// With the strides and the columns that all regions share.
  Matrices matrices;
  /// Without their jobs. Those with the longest sums come first.
  std::vector<Region> all;
};

/// Regions, or the reason that the problem has none.
std::variant<Regions, std::string> offer_regions(const Problem& problem);

}  // namespace faltung::cuda
