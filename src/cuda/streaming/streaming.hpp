// The GPU's streaming passes, for valid operations.
#pragma once

#include "algorithm/streaming.hpp"
#include "cuda/runtime/gpu.hpp"

namespace faltung::cuda {

StreamingPass plan_pass(Gpu& gpu, const Normalization& norm);
StreamingPass plan_pass(Gpu& gpu, const ImageMean& mean);
StreamingPass plan_pass(Gpu& gpu, const ChannelNorm& norm);
StreamingPass plan_pass(Gpu& gpu, const ImageStatistics& statistics);
StreamingPass plan_pass(Gpu& gpu, const NormPass& pass);
StreamingPass plan_pass(Gpu& gpu, const NormTable& table);
StreamingPass plan_pass(Gpu& gpu, const NormGradientTerms& terms);
StreamingPass plan_pass(Gpu& gpu, const LayerNormGradient& gradient);
/// It takes f64 too, without a scale, and any size if it is elementwise.
StreamingPass plan_pass(Gpu& gpu, const ImageMap& map);
StreamingPass plan_pass(Gpu& gpu, const std::vector<Folding>& foldings);

}  // namespace faltung::cuda
