// PyTorch's own kernels as a rival for the engine.
#pragma once

#include "../bindings.hpp"

namespace faltung::python {

/// `bind(pass, tensors, geometry, keeps_results)` returns a function of a stream's handle.
/// `tensors` are x, w, y and the bias, or None, and `geometry` is stride, padding, dilation and
/// groups.
Engine with_host(const Engine& engine, const std::string& name, nb::handle bind);

}  // namespace faltung::python
