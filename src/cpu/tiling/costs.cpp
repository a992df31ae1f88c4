#include "cpu/tiling/costs.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace faltung::cpu {
namespace {

// The elements of a tile that follow each other in the tensor's memory.
double run_of(const Volume& tensor, const Coordinates& size) {
  std::array axes{outer_axis, z_axis, y_axis, x_axis, group_axis, channel_axis};
  std::ranges::sort(axes, {}, [&](Axis axis) { return std::abs(tensor.stride[axis]); });
  Index run = 1;
  for (const Axis axis : axes) {
    if (tensor.size[axis] == 1) continue;
    if (std::abs(tensor.stride[axis]) != run) break;
    run *= std::min(size[axis], tensor.size[axis]);
  }
  return static_cast<double>(run);
}

}  // namespace

double cycles_to_multiply(double rows, double columns, double steps) {
  const double height = std::min(rows, columns == 1 ? 9.0 : 6.0);
  const double width = std::min({columns, rows == 1 ? 8.0 : 4.0, std::max(2.0, 12 / height)});
  // Two multiply-adds and two loads start in a cycle, and a sum takes four to be ready again.
  const double per_step = std::max({0.53 * height * width, 0.6 * (height + width), 4.0});
  return rows / height * columns / width * (steps * per_step + 2 * height * width + 10);
}

double cycles_to_move(const Volume& tensor, const Coordinates& size) {
  double elements = 1;
  for (const Index count : size) elements *= static_cast<double>(count);
  const double run = run_of(tensor, size);
  // Each run starts with a miss that the prefetcher did not see coming.
  const double starts = elements / run * (run == 1 ? 2 : 7 * std::sqrt(std::min(run, 400.0)));
  return 300 + elements * static_cast<double>(tensor.data.element_bytes) / 10 + starts;
}

Config estimated(Config config, double cycles) {
  config.likely_seconds = 1e-6 + cycles / cycles_per_second;
  config.least_seconds = cycles / cycles_per_second / 2;
  return config;
}

}  // namespace faltung::cpu
