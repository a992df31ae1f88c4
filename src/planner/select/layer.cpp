#include "planner/select/layer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "problem/geometry.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

// The amount of work decides which tile fills the device. Its proportions matter less.
constexpr double near_work_ratio = 2.5;
constexpr double near_axis_ratio = 8;
// An axis with fewer outputs is mostly border.
constexpr std::int64_t least_reduced_outputs = 16;

Dims sized_image(const Problem& problem) {
  return problem.pass() == Pass::backward_bias ? problem.y().shape : problem.image_shape();
}

TensorDesc with_size(const TensorDesc& desc, int axis, std::int64_t size) {
  TensorDesc resized = desc;
  resized.shape[axis] = size;
  if (is_packed(desc, nearest_layout(desc))) resized.strides = packed_like(resized).strides;
  return resized;
}

// `resize(entry)` gives each operand's new description.
Problem resized(const Problem& problem, const auto& resize) {
  Operands operands;
  for (const OperandEntry& entry : problem.operands())
    set_operand(operands, entry.operand, resize(entry));
  if (problem.pass() != Pass::backward_bias) return {problem.pass(), operands, problem.options()};
  return Problem::backward_bias(operands.y.value_or(TensorDesc()), problem.output(),
                                problem.options());
}

// On the axis with the most outputs. Absent if those are too few, or the filter would not fit.
std::optional<Problem> with_half_the_image(const Problem& problem) {
  const Dims& y = problem.y().shape;
  const Options& options = problem.options();
  const auto axis = int(std::max_element(y.begin() + 2, y.end()) - y.begin());
  const Gathering gathering = gathering_of(problem);
  const int lifted = axis + 3 - y.size();
  const std::int64_t repeats = gathering.upsample[lifted];
  const std::int64_t fewer = y[axis] / 2 / repeats * repeats;
  if (fewer < least_reduced_outputs || gathering.join_axis == lifted) return std::nullopt;
  std::int64_t fewer_inputs = 0;
  if (problem.pass() != Pass::backward_bias) {
    fewer_inputs = fewer * options.stride[axis - 2];
    std::int64_t least = (problem.w().shape[axis] - 1) * options.dilation[axis - 2];
    if (gathering.padding_mode != PaddingMode::zeros)
      least = std::max({least, options.padding.before[axis - 2], options.padding.after[axis - 2]});
    if (problem.image_shape()[axis] - fewer_inputs <= least) return std::nullopt;
  }
  return resized(problem, [&](const OperandEntry& entry) {
    const auto& [operand, role, desc] = entry;
    if (operand == Operand::w || desc.shape.size() < 3) return desc;
    const Operand like = is_like_output(operand) ? output_of(problem.pass()) : operand;
    return with_size(desc, axis,
                     desc.shape[axis] - (like == Operand::y ? fewer : fewer_inputs / repeats));
  });
}

}  // namespace

std::string layer_text(const Problem& problem) {
  constexpr auto starred = std::to_array<std::string_view>(
      {"x_strides", "y_strides", "x2_strides", "addend_strides", "alpha", "beta", "gamma"});
  const std::string text = to_string(problem);
  std::vector<std::string> words;
  for (const std::string_view word : split_words(text)) {
    const std::string_view field = word.substr(0, word.find('='));
    if (field == "x" || field == "y" || field == "x2") {
      const Operand first = problem.pass() == Pass::backward_bias ? Operand::y : Operand::x;
      const Dims& shape = find_operand(problem, field == "x2" ? Operand::x2 : first)->shape;
      words.push_back(fmt::format("{}=*x{}", field, shape[1]));
      for (int axis = 2; axis < shape.size(); ++axis) words.back() += "x*";
    } else if (std::ranges::count(starred, field) > 0) {
      words.push_back(fmt::format("{}=*", field));
    } else {
      words.emplace_back(word);
    }
  }
  return fmt::format("{}", fmt::join(words, " "));
}

std::vector<std::int64_t> sizes_of(const Problem& problem) {
  const Dims shape = sized_image(problem);
  std::vector<std::int64_t> sizes(shape.begin(), shape.end());
  sizes.erase(sizes.begin() + 1);
  return sizes;
}

double distance_between(std::span<const std::int64_t> first, std::span<const std::int64_t> second) {
  constexpr double unrelated = std::numeric_limits<double>::infinity();
  if (first.size() != second.size()) return unrelated;
  double work = 0;
  double widest = 0;
  for (std::size_t axis = 0; axis < first.size(); ++axis) {
    if (first[axis] == second[axis]) continue;
    // An empty problem's ranking says nothing about any other.
    if (first[axis] <= 0 || second[axis] <= 0) return unrelated;
    const double step = std::log(double(first[axis]) / double(second[axis]));
    work += step;
    widest = std::max(widest, std::abs(step));
  }
  return std::max(std::abs(work) / std::log(near_work_ratio), widest / std::log(near_axis_ratio));
}

Problem with_batch(const Problem& problem, std::int64_t batch) {
  return resized(problem, [&](OperandEntry entry) {
    if (entry.operand != Operand::w && entry.desc.shape.size() > 1) entry.desc.shape[0] = batch;
    return entry.desc;
  });
}

WorkSize work_of(const Problem& problem) {
  const TensorDesc image{problem.dtype(), sized_image(problem), {}};
  const double elements = double(image.element_count()) + double(problem.y().element_count());
  return {problem.flops(), elements * double(size_of(problem.dtype()))};
}

double least_seconds_of(const Problem& problem, const Backend& backend) {
  const auto [flops, image_bytes] = work_of(problem);
  const double width = double(size_of(problem.dtype())) / 2;
  return std::max(flops * width * width / backend.flops_per_second(),
                  image_bytes / backend.bytes_per_second());
}

Problem reduced(Problem problem, WorkSize largest) {
  while (true) {
    const auto [flops, image_bytes] = work_of(problem);
    if (flops <= largest.flops && image_bytes <= largest.image_bytes) return problem;
    const std::int64_t batch = problem.y().shape[0];
    const std::optional<Problem> half =
        batch > 1 ? with_batch(problem, batch - batch / 2) : with_half_the_image(problem);
    if (!half) return problem;
    problem = *half;
  }
}

}  // namespace faltung
