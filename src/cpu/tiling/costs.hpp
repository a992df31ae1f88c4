// Rough cycles of one core, which choose block sizes and rank configs before any is timed.
#pragma once

#include "algorithm/algorithm.hpp"
#include "cpu/tiling/volume.hpp"

namespace faltung::cpu {

inline constexpr double cycles_per_second = 3e9;

/// A Multiplication with that many rows, columns and steps.
double cycles_to_multiply(double rows, double columns, double steps);

/// A tile of that size, out of the tensor or into it.
double cycles_to_move(const Volume& tensor, const Coordinates& size);

/// Reading or writing scratch memory that has left the core's own cache.
inline double cycles_to_stream(double bytes) { return bytes / 24; }

/// Fills in a config's estimates.
Config estimated(Config config, double cycles);

}  // namespace faltung::cpu
