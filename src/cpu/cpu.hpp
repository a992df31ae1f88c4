// The CPU back end, as the engine sees it.
#pragma once

#include <memory>

#include "algorithm/algorithm.hpp"
#include "algorithm/streaming.hpp"
#include "runtime/backend.hpp"

namespace faltung::cpu {

std::unique_ptr<Backend> make_backend();

/// The share of a core's own cache that one task can count on.
double task_cache_bytes();

Registry make_registry(double cache_bytes = task_cache_bytes());

/// For a valid operation.
StreamingPass plan_streaming(const StreamingOp& op);

}  // namespace faltung::cpu
