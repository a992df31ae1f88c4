#include "planner/select/layer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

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

const TensorDesc& sized_image(const Problem& problem) {
  return problem.pass() == Pass::backward_bias ? problem.y() : problem.x();
}

TensorDesc with_size(const TensorDesc& desc, int axis, std::int64_t size) {
  TensorDesc resized = desc;
  resized.shape[axis] = size;
  if (is_packed(desc, nearest_layout(desc))) resized.strides = packed_like(resized).strides;
  return resized;
}

Problem with_images(const Problem& problem, const TensorDesc& x, const TensorDesc& y) {
  if (problem.pass() == Pass::backward_bias)
    return Problem::backward_bias(y, problem.output(), problem.options());
  Operands operands = operands_of(problem);
  operands.x = x;
  operands.y = y;
  return {problem.pass(), operands, problem.options()};
}

// On the axis with the most outputs. Absent if those are too few, or the filter would not fit.
std::optional<Problem> with_half_the_image(const Problem& problem) {
  const TensorDesc& y = problem.y();
  const auto axis = int(std::max_element(y.shape.begin() + 2, y.shape.end()) - y.shape.begin());
  const std::int64_t fewer = y.shape[axis] / 2;
  if (fewer < least_reduced_outputs) return std::nullopt;
  const TensorDesc half = with_size(y, axis, y.shape[axis] - fewer);
  if (problem.pass() == Pass::backward_bias) return with_images(problem, half, half);
  const Options& options = problem.options();
  const std::int64_t inputs = problem.x().shape[axis] - fewer * options.stride[axis - 2];
  if (inputs <= (problem.w().shape[axis] - 1) * options.dilation[axis - 2]) return std::nullopt;
  return with_images(problem, with_size(problem.x(), axis, inputs), half);
}

}  // namespace

std::string layer_text(const Problem& problem) {
  const std::string text = to_string(problem);
  std::vector<std::string> words;
  for (const std::string_view word : split_words(text)) {
    const std::string_view field = word.substr(0, word.find('='));
    if (field == "x" || field == "y") {
      const Dims& shape = sized_image(problem).shape;
      words.push_back(fmt::format("{}=*x{}", field, shape[1]));
      for (int axis = 2; axis < shape.size(); ++axis) words.back() += "x*";
    } else if (field == "x_strides" || field == "y_strides" || field == "alpha" ||
               field == "beta") {
      words.push_back(fmt::format("{}=*", field));
    } else {
      words.emplace_back(word);
    }
  }
  return fmt::format("{}", fmt::join(words, " "));
}

std::vector<std::int64_t> sizes_of(const Problem& problem) {
  const Dims& shape = sized_image(problem).shape;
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
  TensorDesc x = sized_image(problem);
  TensorDesc y = problem.y();
  x.shape[0] = y.shape[0] = batch;
  return with_images(problem, x, y);
}

WorkSize work_of(const Problem& problem) {
  const double elements =
      double(sized_image(problem).element_count()) + double(problem.y().element_count());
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
