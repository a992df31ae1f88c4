// Plots each pass's throughput against its operations per byte, under the device's roofs.
#pragma once

#include <string>
#include <vector>

#include "page/page.hpp"
#include "page/roofs.hpp"

namespace faltung::cli {

/// An SVG element. Each measurement has a time and some arithmetic.
std::string draw_roofline(const Roofs& roofs, const std::vector<Measurement>& measurements);

}  // namespace faltung::cli
