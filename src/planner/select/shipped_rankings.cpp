#include "planner/select/shipped_rankings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "problem/layout.hpp"
#include "store/record.hpp"

namespace faltung {
namespace {

std::string kind_of(const Problem& problem) {
  const Options& options = problem.options();
  const Dims& filter = problem.w().shape;
  const int grouping = options.groups == 1 ? 0 : (filter[1] == 1 ? 1 : 2);
  return fmt::format("{} {} {} {} {} {} {}", int(problem.pass()), int(problem.dtype()),
                     int(nearest_layout(problem.x())), grouping,
                     fmt::join(filter.begin() + 2, filter.end(), "x"),
                     fmt::join(options.stride.begin(), options.stride.end(), "x"),
                     fmt::join(options.dilation.begin(), options.dilation.end(), "x"));
}

// A tile has to suit the channels and a row's length. The number of rows matters less.
std::array<double, 4> place_in_kind(const Problem& problem) {
  const TensorDesc image{problem.dtype(), problem.image_shape(), {}};
  const Dims& x = image.shape;
  return {std::log(double(x[1])), std::log(double(problem.w().shape[0])),
          std::log(double(x[x.size() - 1])),
          0.3 * std::log(double(image.element_count()) / double(x[1]))};
}

}  // namespace

std::string ShippedRankings::winner_for(const Problem& problem) const {
  if (problem.pass() == Pass::backward_bias || problem.flops() == 0) return "";
  std::call_once(is_read_, [&] { read(); });
  const auto distance = [place = place_in_kind(problem)](const auto& one) {
    return std::inner_product(place.begin(), place.end(), one.second.place.begin(), 0.0,
                              std::plus(), [](double a, double b) { return std::abs(a - b); });
  };
  const auto [first, last] = by_kind_.equal_range(kind_of(problem));
  return first == last ? "" : std::ranges::min_element(first, last, {}, distance)->second.winner;
}

void ShippedRankings::read() const {
  for (const char* line : lines_) {
    const Record record = decode(line);
    const auto* ranking = std::get_if<Ranking>(&record);
    if (ranking == nullptr || ranking->candidates.empty()) continue;
    const Problem problem = Problem::parse(ranking->key.problem);
    by_kind_.emplace(kind_of(problem),
                     Entry{place_in_kind(problem), name_of(ranking->candidates.front())});
  }
}

}  // namespace faltung
