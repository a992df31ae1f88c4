#include "cuda/algorithms/pointwise/matrices.hpp"

#include <algorithm>
#include <cstdlib>

#include "cuda/tiling/correlation.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"

namespace faltung::cuda {
namespace {

Digits merged(const Digits& digits) {
  Digits kept;
  for (const Digit& digit : digits) {
    if (digit.extent == 1) continue;
    if (!kept.empty() && digit.stride == kept.back().extent * kept.back().stride) {
      kept.back().extent *= digit.extent;
    } else {
      kept.push_back(digit);
    }
  }
  return kept.empty() ? Digits{{1, 0}} : kept;
}

// 0 unless the index walks through memory in steps of `spread`, with aligned accesses.
int widest_matrix_run(const Flattened& tensor, int along, int spread,
                      const std::vector<int>& gaps) {
  const Digit& first = tensor.indices.at(along).front();
  if (first.stride != spread) return 0;
  int elements =
      std::min(tensor.desc.alignment, TensorDesc::full_alignment) / int(size_of(tensor.desc.dtype));
  elements = run_dividing(tensor.origin, run_dividing(first.extent * spread, elements));
  for (const Digits& digits : tensor.indices) {
    for (const Digit& digit : digits)
      elements = &digit == &first ? elements : run_dividing(digit.stride, elements);
  }
  for (const int gap : gaps) elements = run_dividing(gap, elements);
  return elements / spread;
}

Digits pixels_of(const Geometry& g, const Strides& strides, bool skips) {
  Digits digits;
  for (int axis = 2; axis >= 0; --axis)
    digits.push_back({g.axes[axis].out, strides.space[axis] * (skips ? g.axes[axis].stride : 1)});
  digits.push_back({g.batch, strides.outer});
  return merged(digits);
}

// The elements of a patch in x and in w. They count in the order of x.
std::array<Digits, 2> patch_of(const Geometry& g) {
  std::vector<std::array<Digit, 2>> axes{
      {{{g.in_channels, g.x.channel}, {g.in_channels, g.w.channel}}}};
  for (int axis = 0; axis < 3; ++axis) {
    const SpatialAxis& a = g.axes[axis];
    axes.push_back({{{a.taps, g.x.space[axis] * a.dilation}, {a.taps, g.w.space[axis]}}});
  }
  std::ranges::stable_sort(axes, {}, [](const auto& pair) { return std::abs(pair[0].stride); });
  std::array<Digits, 2> patch;
  for (const auto& [in_x, in_w] : axes) {
    patch[0].push_back(in_x);
    patch[1].push_back(in_w);
  }
  return {merged(patch[0]), merged(patch[1])};
}

// From each pixel of x that has an output to those after it that have none.
std::optional<std::vector<int>> gaps_of(const Geometry& g, int axes) {
  std::vector<int> offsets{0};
  for (int axis = 0; axis < axes; ++axis) {
    const Index steps = g.axes[axis].taps == 1 ? g.axes[axis].stride : 1;
    const auto count = std::ssize(offsets);
    if (steps > (most_gaps + 1) / count) return std::nullopt;
    for (Index number = count; number < count * steps; ++number)
      offsets.push_back(offsets[number - count] + static_cast<int>(g.x.space[axis]));
  }
  offsets.erase(offsets.begin());
  return offsets;
}

std::string matrix_refusal(const Problem& problem, const Geometry& g) {
  const auto is_apart = [](const SpatialAxis& a) {
    const Index span = (a.taps - 1) * a.dilation + 1;
    return a.pad == 0 && span <= a.stride && (a.out - 1) * a.stride + span <= a.in;
  };
  if (g.groups > 1 || !std::ranges::all_of(g.axes, is_apart))
    return "it takes one group, no padding, and a stride of at least the filter's size";
  if (!fits_int_offsets(problem.x()) || !fits_int_offsets(problem.w()) ||
      !fits_int_offsets(problem.y()))
    return "the problem is too large for 32-bit positions";
  const auto covers = [](const SpatialAxis& a) {
    return a.in >= a.out * a.stride && (a.taps == 1 || a.taps == a.stride);
  };
  if (problem.pass() == Pass::backward_data && !std::ranges::all_of(g.axes, covers))
    return "its backward-data needs a whole stride for each output, and one tap or all in it";
  return "";
}

}  // namespace

MatrixView view_of(const Flattened& tensor, int spread, const std::vector<int>& gaps) {
  const auto distance = [&](int index) {
    const Index stride = std::abs(tensor.indices.at(index).front().stride);
    return stride == 0 ? most_position : stride;
  };
  const int along = distance(0) < distance(1) ? 0 : 1;
  MatrixView view{
      {1 - along, std::max(widest_matrix_run(tensor, along, spread, gaps), 2 - spread), spread},
      {nullptr, static_cast<int>(tensor.origin), {}}};
  for (int index = 0; index < 2; ++index) {
    Walk& walk = view.argument.walks[index];
    walk.count = 1;
    int place = 0;
    for (const auto& [extent, stride] : tensor.indices.at(index)) {
      if (place < 3) walk.bases[place] = divisor_of(extent);
      walk.strides[place++] = static_cast<int>(stride);
      walk.count *= static_cast<int>(extent);
    }
    view.sheet.digits[index] = place;
  }
  return view;
}

bool fits_int_offsets(const TensorDesc& desc) {
  const Reach reach = reach_of(desc);
  return std::max(reach.end - reach.begin, desc.element_count()) <= 4 * most_position;
}

Problem with_filter(const Problem& problem, const TensorDesc& w) {
  Operands operands = operands_of(problem);
  operands.w = w;
  return {problem.pass(), operands, problem.options()};
}

Problem with_turned_filter(const Problem& problem) {
  TensorDesc w =
      TensorDesc::packed(problem.dtype(), problem.w().shape, nearest_layout(problem.x()));
  const Index outputs = w.shape[0];
  for (int axis = 0; axis < w.shape.size(); ++axis)
    w.strides[axis] = axis == 0 ? 1 : w.strides[axis] * outputs;
  return with_filter(problem, w);
}

std::variant<Matrices, std::string> offer_matrices(const Problem& problem) {
  const Geometry g = geometry_of(problem);
  if (std::string reason = matrix_refusal(problem, g); !reason.empty()) return reason;
  const auto [in_x, in_w] = patch_of(g);
  const Flattened x{problem.x(), {pixels_of(g, g.x, true), in_x}};
  const Flattened y{problem.y(),
                    {pixels_of(g, g.y, false), merged({{g.out_channels, g.y.channel}})}};
  const Flattened w{problem.w(), {merged({{g.out_channels, g.w.outer}}), in_w}, g.w_origin};
  const SpatialAxis& width = g.axes[2];
  const bool may_spread = width.taps == 1 && width.stride == 2 && g.x.space[2] == 1 &&
                          width.in == 2 * width.out && width.out > 1;
  if (problem.pass() == Pass::backward_data) {
    const auto gaps = gaps_of(g, 3);
    if (!gaps) return "the strides leave too many gaps";
    const std::vector<int> outer_gaps = gaps_of(g, 2).value_or(*gaps);
    const MatrixView spread = view_of(x, 2, outer_gaps);
    if (may_spread && spread.sheet.is_turned != 0 && spread.sheet.run > 0)
      return Matrices{view_of(y), view_of(w.swapped()), spread, outer_gaps};
    return Matrices{view_of(y), view_of(w.swapped()), view_of(x, 1, *gaps), *gaps};
  }
  const bool is_forward = problem.pass() == Pass::forward;
  const Flattened inputs = is_forward ? x : x.swapped();
  // A copy moves at least four bytes.
  MatrixView a = view_of(inputs, 2);
  if (!may_spread || size_of(problem.dtype()) > 2 || a.sheet.run == 0 ||
      (a.sheet.is_turned != 0) != is_forward)
    a = view_of(inputs);
  if (is_forward) return Matrices{a, view_of(w), view_of(y), {}};
  return Matrices{a, view_of(y.swapped()), view_of(w.swapped()), {}};
}

std::optional<TileSpec> tiles_of(const MatrixView& view, std::array<int, 2> tile,
                                 int element_bytes) {
  const Sheet& sheet = view.sheet;
  const int along = sheet.is_turned != 0 ? 0 : 1;
  const Walk& row = view.argument.walks[along];
  const Walk& rows = view.argument.walks[1 - along];
  const int axes = sheet.digits[1 - along];
  if (sheet.spread != 1 || sheet.run * element_bytes != 16 || sheet.digits[along] > 1 || axes > 3)
    return std::nullopt;
  if (tile.at(along) * element_bytes < mapped_row_bytes || row.count < tile.at(along) ||
      rows.count < tile.at(1 - along))
    return std::nullopt;
  TileSpec spec{element_bytes,
                tile.at(1 - along),
                axes == 1,
                Index{view.argument.origin} * element_bytes,
                {std::uint64_t(row.count)},
                {}};
  Index span = row.count;
  Index rows_left = rows.count;
  for (int axis = 0; axis < 3; ++axis) {
    const Index stride = axis < axes ? rows.strides[axis] : span;
    const Index extent = axis + 1 < axes ? rows.bases[axis].value : rows_left;
    // TMA walks forwards only.
    if (stride < span) return std::nullopt;
    spec.extents.at(1 + axis) = extent;
    spec.row_strides.at(axis) = stride * element_bytes;
    span += stride * (extent - 1);
    rows_left /= extent;
  }
  return spec;
}

}  // namespace faltung::cuda
