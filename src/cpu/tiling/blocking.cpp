#include "cpu/tiling/blocking.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "problem/checked.hpp"

namespace faltung::cpu {
namespace {

// Threads do not finish together. This is the wait, in tasks.
constexpr double straggling = 0.25;

Index even_block(Index size, Index most, Index grain) {
  const Index parts = ceil_div(size, std::max(grain, most / grain * grain));
  return std::min(size, round_up(ceil_div(size, parts), grain));
}

}  // namespace

Index Blocking::tasks() const {
  Index count = 1;
  for (int axis = 0; axis < axis_count; ++axis) count *= ceil_div(size[axis], block[axis]);
  return count;
}

Window Blocking::window(Index number) const {
  Window window{.count = block};
  for (int axis = axis_count - 1; axis >= 0; --axis) {
    if (block[axis] == size[axis]) continue;
    const Index parts = ceil_div(size[axis], block[axis]);
    window.first[axis] = number % parts * block[axis];
    window.count[axis] = std::min(block[axis], size[axis] - window.first[axis]);
    number /= parts;
  }
  return window;
}

double Blocking::cycles(int threads) const {
  // Tasks at the edges are smaller, but not cheaper in full proportion.
  double whole_tasks = 1;
  for (int axis = 0; axis < axis_count; ++axis)
    whole_tasks *= double(size[axis]) / double(block[axis]);
  const double work = (3 * whole_tasks + double(tasks())) / 4;
  if (threads == 1) return task.cycles * work;
  const auto rounds = static_cast<double>(ceil_div<Index>(tasks(), threads));
  return task.cycles * (std::max(1.0, rounds * work / double(tasks())) + straggling);
}

Coordinates usual_tile(const Coordinates& image, Index pixels) {
  Coordinates tile = all_ones;
  for (const Axis axis : {x_axis, y_axis, z_axis, outer_axis}) {
    const Index rows_to_come = axis == x_axis ? std::min<Index>(image[y_axis], 4) : 1;
    tile[axis] = std::min(image[axis], pixels / rows_to_come);
    pixels /= tile[axis];
  }
  return tile;
}

Blocking choose_blocking(const Coordinates& size, const BlockingLimits& limits,
                         const std::function<Appraisal(const Coordinates& block)>& appraise) {
  Blocking best{size, size, {}};
  for (int axis = 0; axis < axis_count; ++axis) {
    if (limits.most[axis] > 0) {
      best.block[axis] = even_block(size[axis], limits.most[axis], limits.grain[axis]);
    }
  }
  best.task = appraise(best.block);
  while (true) {
    const bool fits = best.task.bytes <= limits.bytes;
    std::optional<Blocking> next;
    double least_price = fits ? -0.01 : std::numeric_limits<double>::infinity();
    for (int axis = 0; axis < axis_count; ++axis) {
      Blocking cut = best;
      cut.block[axis] = even_block(size[axis], best.block[axis] * 4 / 5, limits.grain[axis]);
      if (cut.block[axis] >= best.block[axis]) continue;
      cut.task = appraise(cut.block);
      const int threads = fits ? limits.threads : 1;
      const double dearer = std::log(cut.cycles(threads) / best.cycles(threads));
      const double smaller = std::log(best.task.bytes / cut.task.bytes);
      const double price = fits ? dearer : dearer / smaller;
      if ((fits || smaller > 0.02) && price < least_price) {
        least_price = price;
        next = cut;
      }
    }
    if (!next) return best;
    best = *next;
  }
}

}  // namespace faltung::cpu
