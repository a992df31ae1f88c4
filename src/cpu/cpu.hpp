// The CPU back end, as the engine sees it.
#pragma once

#include <memory>

#include "algorithm/algorithm.hpp"
#include "runtime/backend.hpp"

namespace faltung::cpu {

std::unique_ptr<Backend> make_backend();
Registry make_registry();

}  // namespace faltung::cpu
