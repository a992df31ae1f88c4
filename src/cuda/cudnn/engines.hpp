// Which of cuDNN's engines may run a graph, and how one is named and made again from its name.
#pragma once

#include <vector>

#include "algorithm/algorithm.hpp"
#include "cuda/cudnn/descriptor.hpp"

namespace faltung::cuda::cudnn {

/// The heuristics' choices, then the fallbacks, without those that the math policy rules out.
std::vector<Config> list_engines(const Problem& problem, cudnnHandle_t handle);

/// The finished execution plan of one of them. Some engines compile a kernel here.
Descriptor make_execution_plan(const Problem& problem, const Config& config, cudnnHandle_t handle);

/// Whether an engine with this numerical note keeps the promises of the problem's math policy.
bool is_allowed(cudnnBackendNumericalNote_t note, const Problem& problem);

}  // namespace faltung::cuda::cudnn
