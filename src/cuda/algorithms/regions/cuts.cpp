#include "cuda/algorithms/regions/cuts.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "cuda/tiling/correlation.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// With fewer, a round of the sum would gather from many pixels.
constexpr Index least_region_channels = 16;
constexpr Index most_region_taps = 1024;

struct Interval {
  Index first = 0;
  Index count = 0;

  bool operator==(const Interval&) const = default;
};

// Along one axis.
struct Meeting {
  Interval outputs;
  Interval taps;
};

using Box = std::array<Meeting, 3>;

// Those for which the tap is inside the image.
Interval outputs_under(const SpatialAxis& axis, Index tap) {
  const auto first_from = [&](Index input) {
    const Index distance = std::max<Index>(input + axis.pad - tap * axis.dilation, 0);
    return std::min(ceil_div(distance, axis.stride), axis.out);
  };
  const Index count = first_from(axis.in) - first_from(0);
  return {count > 0 ? first_from(0) : 0, count};
}

// Each tap is in one.
std::vector<Meeting> cut_taps(const SpatialAxis& axis) {
  std::vector<Meeting> all;
  for (Index tap = 0; tap < axis.taps; ++tap) {
    const Interval outputs = outputs_under(axis, tap);
    if (all.empty() || all.back().outputs != outputs) all.push_back({outputs, {tap}});
    ++all.back().taps.count;
  }
  return all;
}

// Each output is in one.
std::vector<Meeting> cut_outputs(const SpatialAxis& axis) {
  const std::vector<Meeting> by_taps = cut_taps(axis);
  std::set<Index> ends{axis.out};
  for (const auto& [outputs, taps] : by_taps)
    ends.insert({outputs.first, outputs.first + outputs.count});
  ends.erase(0);
  std::vector<Meeting> all;
  for (Index first = 0; const Index end : ends) {
    Meeting own{{first, end - first}, {}};
    for (const auto& [outputs, taps] : by_taps) {
      if (first < outputs.first || end > outputs.first + outputs.count) continue;
      own.taps = {own.taps.count == 0 ? taps.first : own.taps.first, own.taps.count + taps.count};
    }
    all.push_back(own);
    first = end;
  }
  return all;
}

// Backward-data at stride 1 is a forward pass from dy to dx whose taps step backwards.
Geometry from_dy_to_dx(Geometry g) {
  std::swap(g.x, g.y);
  std::swap(g.in_channels, g.out_channels);
  std::swap(g.w.outer, g.w.channel);
  for (SpatialAxis& axis : g.axes)
    axis = {axis.out, axis.in, axis.taps, 1, -axis.dilation, -axis.pad};
  return g;
}

// Gives a, b and d. Every box has the same digits, since one kernel walks them all.
std::array<Flattened, 3> factors_of(const Problem& problem, const Geometry& g, const Box& box) {
  const bool is_reversed = problem.pass() == Pass::backward_data;
  Flattened x{is_reversed ? problem.y() : problem.x(), {{{}, {{g.in_channels, g.x.channel}}}}};
  Flattened w{
      problem.w(), {{{{g.out_channels, g.w.outer}}, {{g.in_channels, g.w.channel}}}}, g.w_origin};
  Flattened y{is_reversed ? problem.x() : problem.y(), {{{}, {{g.out_channels, g.y.channel}}}}};
  bool is_empty = false;
  for (int at = 2; at >= 0; --at) {
    const SpatialAxis& axis = g.axes[at];
    const auto& [outputs, taps] = box.at(at);
    if (axis.out > 1) {
      x.indices[0].push_back({outputs.count, g.x.space[at] * axis.stride});
      y.indices[0].push_back({outputs.count, g.y.space[at]});
    }
    if (axis.taps > 1) {
      x.indices[1].push_back({taps.count, g.x.space[at] * axis.dilation});
      w.indices[1].push_back({taps.count, g.w.space[at]});
    }
    is_empty |= outputs.count == 0 || taps.count == 0;
    if (!is_empty)
      x.origin +=
          (outputs.first * axis.stride + taps.first * axis.dilation - axis.pad) * g.x.space[at];
    w.origin += taps.first * g.w.space[at];
    y.origin += outputs.first * g.y.space[at];
  }
  x.indices[0].push_back({g.batch, g.batch > 1 ? g.x.outer : 0});
  y.indices[0].push_back({g.batch, g.batch > 1 ? g.y.outer : 0});
  if (problem.pass() == Pass::backward_filter) return {x.swapped(), y.swapped(), w.swapped()};
  return {x, w, y};
}

Counting counting_of(const Digits& digits, bool is_empty) {
  Counting counting{is_empty ? 0 : 1, {}};
  for (int place = 0; const Digit& digit : digits) {
    if (place < 3) counting.bases[place++] = divisor_of(std::max<Index>(digit.extent, 1));
    counting.count *= static_cast<int>(digit.extent);
  }
  return counting;
}

// Empty if there are too many.
std::vector<Box> boxes_of(const Geometry& g, bool is_gradient) {
  std::vector<Box> boxes(1);
  for (int at = 0; at < 3; ++at) {
    const std::vector<Meeting> cuts = is_gradient ? cut_taps(g.axes[at]) : cut_outputs(g.axes[at]);
    if (boxes.size() * cuts.size() > most_regions) return {};
    std::vector<Box> finer;
    for (Box box : boxes) {
      for (const Meeting& cut : cuts) {
        box.at(at) = cut;
        finer.push_back(box);
      }
    }
    boxes = std::move(finer);
  }
  return boxes;
}

std::string region_refusal(const Problem& problem, const Geometry& g) {
  if (g.groups > 1 || std::min(g.in_channels, g.out_channels) < least_region_channels ||
      g.x.channel != 1 || g.y.channel != 1)
    return fmt::format("it takes one group of {} channels or more, which come last",
                       least_region_channels);
  const auto most = [&](Index SpatialAxis::* field) {
    return std::ranges::max(g.axes, {}, field).*field;
  };
  if (most(&SpatialAxis::taps) == 1 || most(&SpatialAxis::taps) > most_region_taps)
    return fmt::format("it takes 2 to {} taps along the filter's longest axis", most_region_taps);
  if (problem.pass() == Pass::backward_data && most(&SpatialAxis::stride) > 1)
    return "it has no strided backward-data";
  if (!fits_int_offsets(problem.x()) || !fits_int_offsets(problem.w()) ||
      !fits_int_offsets(problem.y()))
    return "the problem is too large for 32-bit positions";
  return "";
}

}  // namespace

std::variant<Regions, std::string> offer_regions(const Problem& problem) {
  Geometry g = geometry_of(problem);
  if (std::string reason = region_refusal(problem, g); !reason.empty()) return reason;
  if (problem.pass() == Pass::backward_data) g = from_dy_to_dx(g);
  const bool is_gradient = problem.pass() == Pass::backward_filter;
  const std::vector<Box> boxes = boxes_of(g, is_gradient);
  if (boxes.empty())
    return fmt::format("its padding cuts the layer into more than {} regions", most_regions);

  Regions regions;
  std::array<std::vector<int>, 3> origins;
  for (const Box& box : boxes) {
    const auto [a, b, d] = factors_of(problem, g, box);
    const bool has_no_terms = std::ranges::any_of(
        box, [](const Meeting& one) { return one.outputs.count == 0 || one.taps.count == 0; });
    const Region region{.origins = {int(a.origin), int(b.origin), int(d.origin)},
                        .rows = counting_of(a.indices[0], false),
                        .sum = counting_of(a.indices[1], has_no_terms)};
    for (int at = 0; at < 3; ++at) origins.at(at).push_back(region.origins[at]);
    regions.all.push_back(region);
  }
  std::ranges::stable_sort(regions.all, std::greater(),
                           [](const Region& one) { return one.sum.count; });

  constexpr Meeting one_product{{0, 1}, {0, 1}};
  auto [a, b, d] = factors_of(problem, g, {one_product, one_product, one_product});
  a.origin = 0;
  regions.matrices = {
      view_of(a, 1, origins[0]), view_of(b, 1, origins[1]), view_of(d, 1, origins[2]), {}};
  // A run of pixels would cross the edges of regions.
  const Matrices& found = regions.matrices;
  if ((found.a.sheet.is_turned != 0) != is_gradient ||
      ((is_gradient ? found.b : found.d).sheet.is_turned != 0) != is_gradient)
    return "the pixels of an image overlap";
  return regions;
}

}  // namespace faltung::cuda
