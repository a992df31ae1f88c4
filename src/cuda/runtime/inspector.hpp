// Looks at test results on the GPU.
#pragma once

#include <memory>

#include "cuda/runtime/gpu.hpp"
#include "runtime/backend.hpp"

namespace faltung::cuda {

KernelSpec inspection_kernel();

/// Throws Error. It must go before `backend` does.
std::unique_ptr<Inspector> make_inspector(Backend& backend, Kernel kernel);

}  // namespace faltung::cuda
