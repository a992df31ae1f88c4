// The GPU's streaming passes, for valid operations.
#pragma once

#include "algorithm/streaming.hpp"
#include "cuda/runtime/gpu.hpp"

namespace faltung::cuda {

StreamingPass plan_pass(Gpu& gpu, const Normalization& norm);
StreamingPass plan_pass(Gpu& gpu, const ImageMean& mean);
StreamingPass plan_pass(Gpu& gpu, const std::vector<Folding>& foldings);

}  // namespace faltung::cuda
