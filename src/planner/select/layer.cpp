#include "planner/select/layer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "problem/operands.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

// The amount of work decides which tile fills the device. Its proportions matter less.
constexpr double near_work_ratio = 2.5;
constexpr double near_axis_ratio = 8;

const TensorDesc& sized_image(const Problem& problem) {
  return problem.pass() == Pass::backward_bias ? problem.y() : problem.x();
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
  TensorDesc y = problem.y();
  y.shape[0] = batch;
  if (problem.pass() == Pass::backward_bias) {
    return Problem::backward_bias(y, problem.output(), problem.options());
  }
  Operands operands = operands_of(problem);
  operands.x.shape[0] = batch;
  operands.y = y;
  return {problem.pass(), operands, problem.options()};
}

}  // namespace faltung
