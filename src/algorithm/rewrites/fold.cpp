// Space-to-depth as a view. Where a window moves in steps of several taps, or does not move at all,
// those taps are as good as channels. Kernels are far better at many channels than at long strides.
#include <fmt/core.h>

#include <numeric>

#include "algorithm/rewrites/rewrites.hpp"
#include "problem/checked.hpp"
#include "problem/operands.hpp"
#include "runtime/source_version.hpp"

namespace faltung {
namespace {

// Fewer do not fill a vector, and would only lengthen the race.
constexpr std::int64_t least_folded_taps = 8;

// Whether `count` steps of `inner` make one step of `outer`.
bool continues(std::int64_t inner, std::int64_t count, std::int64_t outer) {
  return outer % count == 0 && outer / count == inner;
}

// Makes runs of `taps` along an axis part of the channels: the fastest part, or else the slowest.
bool fold_tensor(TensorDesc& desc, int axis, std::int64_t taps, bool taps_are_fastest) {
  const std::int64_t channels = desc.shape[1];
  std::int64_t& stride = desc.strides[axis + 2];
  if (channels > 1 && !(taps_are_fastest ? continues(stride, taps, desc.strides[1])
                                         : continues(desc.strides[1], channels, stride))) {
    return false;
  }
  if (channels == 1 || taps_are_fastest) desc.strides[1] = stride;
  desc.shape[1] *= taps;
  desc.shape[axis + 2] /= taps;
  if (desc.shape[axis + 2] > 1) stride *= taps;
  return true;
}

// Nothing unless some taps of the axis can be folded.
std::optional<Problem> fold_axis(const Problem& problem, int axis) {
  Options options = problem.options();
  const bool moves = problem.y().shape[axis + 2] > 1;
  std::int64_t taps = moves ? options.stride[axis] : 0;
  for (const std::int64_t size : {problem.w().shape[axis + 2], problem.x().shape[axis + 2],
                                  options.padding.before[axis], options.padding.after[axis]}) {
    taps = std::gcd(taps, size);
  }
  if (taps == 1 || options.dilation[axis] != 1) return std::nullopt;
  options.stride[axis] = ceil_div(options.stride[axis], taps);
  options.padding.before[axis] /= taps;
  options.padding.after[axis] /= taps;

  for (const bool taps_are_fastest : {true, false}) {
    // A group's channels have to stay together.
    if (!taps_are_fastest && options.groups > 1) break;
    Operands operands = operands_of(problem);
    if (!fold_tensor(operands.x, axis, taps, taps_are_fastest) ||
        !fold_tensor(operands.w, axis, taps, taps_are_fastest)) {
      continue;
    }
    if (operands.bias && problem.pass() == Pass::backward_data) {
      // No stride repeats each of several values.
      if (operands.bias->shape[0] > 1 && operands.bias->strides[0] != 0) break;
      operands.bias->shape[0] *= taps;
      operands.bias->strides[0] = 0;
    }
    return Problem(problem.pass(), operands, options);
  }
  return std::nullopt;
}

// One axis may adjoin the channels only once another has joined them.
Problem fold_all(const Problem& problem) {
  for (int axis = 0; axis < problem.x().shape.size() - 2; ++axis) {
    if (const std::optional<Problem> folded = fold_axis(problem, axis)) return fold_all(*folded);
  }
  return problem;
}

class Fold final : public Algorithm {
 public:
  std::string_view name() const override { return "fold"; }
  std::string version() const override { return source_version({"algorithm/rewrites/fold"}); }

  Offer make_offer(const Problem& problem) const override {
    if (const auto reason = refusal_to_convolve(problem)) return refuse(*reason);
    if (problem.x().element_count() == 0) return refuse("x is empty");
    if (problem.options().flip) return refuse("the filter is flipped");
    const Problem part = fold_all(problem);
    if (part.w().shape[1] / problem.w().shape[1] < least_folded_taps)
      return refuse(fmt::format("fewer than {} taps can be viewed as channels", least_folded_taps));
    return {{Config{.parts = {part}}}};
  }

  // Every tensor starts at the same address.
  ExecutablePtr plan(const Problem& /*problem*/, const Config& /*config*/,
                     const std::vector<ExecutablePtr>& parts) const override {
    return parts.front();
  }
};

}  // namespace

std::unique_ptr<const Algorithm> make_fold() { return std::make_unique<Fold>(); }

}  // namespace faltung
