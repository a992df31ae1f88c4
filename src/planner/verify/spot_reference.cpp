#include "planner/verify/spot_reference.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <span>
#include <utility>

#include "planner/verify/spot_sums.hpp"
#include "problem/operands.hpp"
#include "runtime/background.hpp"
#include "runtime/parallel.hpp"

namespace faltung {
namespace {

constexpr std::int64_t most_spots = 1 << 16;

// Few, since each takes the sums of all its channels.
constexpr std::int64_t least_pixels = 4;

// Up to the norm.
void sum_terms(const TestTensors& test_tensors, const SpotSums& sums, Operand written, Spot& spot) {
  const Problem& problem = test_tensors.problem();
  const Options& options = problem.options();
  // An empty tensor may have other axes that are far too long to list.
  if (written == Operand::bias) {
    if (problem.y().element_count() > 0) sums.sum_channel(spot);
  } else if (!is_empty(problem)) {
    sums.convolve(spot);
  }
  const double old =
      options.beta == 0 ? 0 : options.beta * value_at(test_tensors.operand(written), spot.index);
  const double addend =
      has(problem, Operand::addend)
          ? options.gamma * value_at(test_tensors.operand(Operand::addend), spot.index)
          : 0;
  const double scale = options.alpha * coefficient_at(test_tensors, Operand::scale, spot.index, 1);
  const double bias = coefficient_at(test_tensors, Operand::bias, spot.index, 0);
  spot.value = scale * spot.value + old + addend + bias;
  spot.magnitude = std::hypot(scale * std::sqrt(spot.magnitude), std::hypot(old, addend), bias);
  spot.total = std::abs(scale) * spot.total + std::abs(old) + std::abs(addend) + std::abs(bias);
}

// An error in any channel reaches the others through the mean and the divisor.
void normalize(const TestTensors& test_tensors, std::span<Spot> pixel) {
  const PixelNorm& norm = test_tensors.problem().options().norm;
  const auto count = static_cast<double>(pixel.size());
  double mean = 0;
  for (const Spot& spot : pixel) mean += norm.kind == NormKind::layer ? spot.value / count : 0;
  double squares = 0;
  double typical = 0;
  for (const Spot& spot : pixel) {
    squares += (spot.value - mean) * (spot.value - mean);
    typical += spot.magnitude * spot.magnitude / count;
  }
  const double divisor = norm.kind == NormKind::l2 ? std::max(std::sqrt(squares), norm.epsilon)
                                                   : std::sqrt(squares / count + norm.epsilon);
  for (Spot& spot : pixel) {
    const double scale =
        norm.factor / divisor * coefficient_at(test_tensors, Operand::norm_scale, spot.index, 1);
    const double shift = coefficient_at(test_tensors, Operand::norm_shift, spot.index, 0);
    spot.value = (spot.value - mean) * scale + shift;
    spot.magnitude = std::hypot(scale * std::max(spot.magnitude, std::sqrt(typical)), shift);
  }
}

void activate(const Options& options, Spot& spot) {
  spot.value = activated(options.activation, options.slope, spot.value);
  // A sigmoid is rounded near a half, however small the terms are.
  const double at_zero = activated(options.activation, options.slope, 0);
  spot.magnitude = std::hypot(spot.magnitude, at_zero);
  spot.total += at_zero;
}

// By a difference, which shares no formula with a kernel. At a kink it takes the side that
// PyTorch does: the one below 0, or the one outside the ramp.
double derivative_at(const Options& options, double z) {
  constexpr double step = 0x1p-20;
  const auto value = [&](double at) { return activated(options.activation, options.slope, at); };
  if (options.activation == Activation::gelu || options.activation == Activation::gelu_tanh ||
      options.activation == Activation::silu || options.activation == Activation::sigmoid) {
    return (value(z + step) - value(z - step)) / (2 * step);
  }
  const double outwards = z > 0 ? 0x1p-28 : -0x1p-28;
  return (value(z + outwards) - value(z)) / outwards;
}

void differentiate(const TestTensors& test_tensors, Spot& spot) {
  const auto coefficient = [&](Operand operand, double fallback) {
    return coefficient_at(test_tensors, operand, spot.index, fallback);
  };
  const Problem& problem = test_tensors.problem();
  const double saved = value_at(test_tensors.operand(Operand::saved), spot.index);
  const double z =
      has(problem, Operand::preactivation)
          ? value_at(test_tensors.operand(Operand::preactivation), spot.index)
          : (saved - coefficient(Operand::saved_mean, 0)) * coefficient(Operand::saved_scale, 1) +
                coefficient(Operand::saved_shift, 0);
  spot.value *= derivative_at(problem.options(), z);
}

std::vector<Spot> choose_spots(const TensorDesc& output, std::int64_t count, std::uint64_t seed) {
  const Dims& shape = output.shape;
  const bool all = count >= output.element_count();
  std::vector<Spot> spots(std::min(count, output.element_count()), Spot{shape});
  std::mt19937_64 generator(seed);
  for (std::int64_t number = 0; number < std::ssize(spots); ++number) {
    const bool is_corner = number < std::int64_t{1} << shape.size();
    std::int64_t rest = number;
    for (int axis = shape.size() - 1; axis >= 0; --axis) {
      const std::int64_t last = shape[axis] - 1;
      std::int64_t& index = spots[number].index[axis];
      if (all || is_corner) {
        const std::int64_t choices = all ? shape[axis] : 2;
        index = rest % choices * (all ? 1 : last);
        rest /= choices;
      } else {
        const std::uint64_t kind = generator() % 8;
        const auto anywhere = static_cast<std::int64_t>(generator() % shape[axis]);
        index = kind < 2 ? anywhere % 3 : anywhere;
        if (kind == 1) index = last - index;
      }
    }
  }
  return spots;
}

// All channels of some pixels.
std::vector<Spot> choose_pixels(TensorDesc output, std::int64_t spots, std::uint64_t seed) {
  const std::int64_t channels = std::exchange(output.shape[1], 1);
  if (channels == 0) return {};
  const std::int64_t count = std::max(spots / channels, least_pixels);
  // The first ones are corners, of which a small sample takes only the outermost two.
  constexpr std::int64_t most_corners = 1 << Dims::capacity;
  std::vector<Spot> pixels = choose_spots(output, count + most_corners, seed);
  if (std::ssize(pixels) == count + most_corners) {
    pixels[1] = pixels[(1 << output.shape.size()) - 1];
    pixels.erase(pixels.begin() + 2, pixels.begin() + 2 + most_corners);
  }
  std::vector<Spot> all;
  for (Spot& pixel : pixels) {
    for (pixel.index[1] = 0; pixel.index[1] < channels; ++pixel.index[1]) all.push_back(pixel);
  }
  return all;
}

}  // namespace

std::vector<Spot> reference_spots(const TestTensors& test_tensors, Operand written,
                                  double multiply_adds, std::int64_t least, std::uint64_t seed) {
  const Problem& problem = test_tensors.problem();
  auto& known = test_tensors.references().spots;
  const std::string key =
      fmt::format("{}; {} {}; {} {} {} {}", to_string(problem), test_tensors.filling(),
                  test_tensors.seed(), int(written), multiply_adds, least, seed);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  const TensorDesc& output = test_tensors.operand(written).desc;
  const auto elements = static_cast<double>(output.element_count());
  // Setting up one sum costs about as much as this many of its terms.
  constexpr double overhead = 500;
  const double terms =
      written == Operand::bias ? double(problem.y().element_count()) : problem.flops() / 2;
  // A term of a gathered image takes several times as long.
  const BlockParts parts = block_parts(problem);
  const double cost = (parts.reshapes_image() ? 4 : 1) * terms / std::max(elements, 1.0) + overhead;
  const std::int64_t count = std::clamp(std::int64_t(multiply_adds / cost), least, most_spots);
  std::vector<Spot> spots =
      parts.norm ? choose_pixels(output, count, seed) : choose_spots(output, count, seed);
  const SpotSums sums(test_tensors);
  for_each_in_parallel(spots.size(), [&](std::size_t index) {
    stop_background_if_asked();
    sum_terms(test_tensors, sums, written, spots[index]);
  });
  for (std::size_t first = 0; parts.norm && first < spots.size(); first += output.shape[1])
    normalize(test_tensors, std::span(spots).subspan(first, output.shape[1]));
  for (Spot& spot : spots) {
    if (parts.activation_gradient) {
      differentiate(test_tensors, spot);
    } else {
      activate(problem.options(), spot);
    }
  }
  return known[key] = std::move(spots);
}

}  // namespace faltung
