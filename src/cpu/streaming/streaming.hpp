// The CPU's streaming passes, for valid operations.
#pragma once

#include "algorithm/streaming.hpp"
#include "problem/element.hpp"

namespace faltung::cpu {

StreamingPass plan_pass(const Normalization& norm);
StreamingPass plan_pass(const ImageMean& mean);
StreamingPass plan_pass(const ChannelNorm& norm);
StreamingPass plan_pass(const ImageStatistics& statistics);
StreamingPass plan_pass(const NormPass& pass);
StreamingPass plan_pass(const NormTable& table);
StreamingPass plan_pass(const NormGradientTerms& terms);
StreamingPass plan_pass(const LayerNormGradient& gradient);
/// It takes f64 too, without a scale.
StreamingPass plan_pass(const ImageMap& map);
StreamingPass plan_pass(const std::vector<Folding>& foldings);

inline float read_stored(const void* data, StoredAs type, Index at, float fallback) {
  if (type == StoredAs::absent) return fallback;
  return visit_element(static_cast<DType>(type), [&]<class Element>(Element) {
    return static_cast<float>(static_cast<const Element*>(data)[at]);
  });
}

}  // namespace faltung::cpu
