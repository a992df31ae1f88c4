// Shape inference. The shapes given have been checked: one rank, and no empty spatial axis.
#pragma once

#include <utility>

#include "faltung/options.hpp"

namespace faltung {

/// Checks stride, dilation and padding, and spells them out for each axis.
void resolve_geometry(const Dims& x, const Dims& w, Options& options);

Dims output_shape(const Dims& x, const Dims& w, const Options& resolved);

/// The shape of a transposed convolution's output, and the options of the convolution that maps
/// that output back to `input`.
std::pair<Dims, Options> transposed_geometry(const Dims& input, const Dims& w,
                                             const Options& options, const Dims& output_padding);

}  // namespace faltung
