#include "algorithm/rewrites/rewrites.hpp"

#include <algorithm>

#include "algorithm/rewrites/staged_plan.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"

namespace faltung {
namespace {

constexpr std::array convolved_operands{Operand::x, Operand::w, Operand::y};
constexpr std::int64_t least_relayout_channels = 64;
constexpr std::int64_t least_relayout_taps = 64;
constexpr std::int64_t least_channels_under_many_taps = 8;

bool has_bias_or_activation(const Problem& problem) {
  return problem.bias() || problem.options().activation != Activation::none;
}

// A sum that is rounded to a half type must have all its terms, or it would be rounded twice.
bool must_round_once(const Problem& problem) { return size_of(problem.dtype()) == 2; }

// The copy out of the workspace applies all of the epilogue but alpha, where it may.
void leave_epilogue_to_copy(const Problem& problem, Operands& operands, Options& options) {
  if (must_round_once(problem)) return;
  operands.bias.reset();
  options.beta = 0;
  options.activation = Activation::none;
}

// The padding after each axis, made equal to the padding before wherever that changes nothing.
Dims evened_padding_after(const Problem& problem) {
  const Options& options = problem.options();
  Dims after = options.padding.after;
  for (int axis = 0; axis < after.size(); ++axis) {
    const std::int64_t before = options.padding.before[axis];
    const std::int64_t reached = (problem.y().shape[axis + 2] - 1) * options.stride[axis] +
                                 (problem.w().shape[axis + 2] - 1) * options.dilation[axis] + 1;
    const std::int64_t unused = problem.x().shape[axis + 2] + 2 * before - reached;
    if (unused >= 0 && unused < options.stride[axis]) after[axis] = before;
  }
  return after;
}

Offer offer_part(std::string_view name, const Problem& part) {
  return {{Config{.name = std::string(name), .parts = {part}}}};
}

Problem packed_in(Layout layout, const Problem& problem) {
  Operands operands = operands_of(problem);
  Options options = problem.options();
  for (const Operand operand : convolved_operands) {
    const TensorDesc& given = *find_operand(problem, operand);
    const TensorDesc packed = TensorDesc::packed(given.dtype, given.shape, layout);
    set_operand(operands, operand, packed);
    if (operand == output_of(problem.pass()) && packed != given) {
      leave_epilogue_to_copy(problem, operands, options);
    }
  }
  return {problem.pass(), operands, options};
}

// Copies views, unaligned tensors and filters of another format into one packed layout.
Offer repack(const Problem& problem) {
  if (common_packed_layout(problem)) return refuse("the tensors are already packed in one layout");
  const bool x_is_larger = problem.x().element_count() >= problem.y().element_count();
  const bool x_decides = problem.y().shape[1] == 1 || (x_is_larger && problem.x().shape[1] > 1);
  const Layout layout = nearest_layout(x_decides ? problem.x() : problem.y());
  return offer_part(to_string(layout), packed_in(layout, problem));
}

// Transposes into the other layout and back, for the tensor cores' sake. They sum over the channels
// of wide groups, and along the rows of a depthwise layer.
Offer relayout(const Problem& problem) {
  const std::optional<Layout> given = common_packed_layout(problem);
  if (!given) return refuse("it starts from a packed layout");
  const bool is_tf32 = problem.dtype() == DType::f32 && problem.options().math.allow_tf32;
  if (size_of(problem.dtype()) != 2 && !is_tf32) return refuse("it pays only on the tensor cores");
  const Dims& filter = problem.w().shape;
  const std::int64_t outputs = filter[0] / problem.options().groups;
  const std::int64_t taps = problem.w().element_count() / filter[0] / filter[1];
  const std::int64_t channels = std::min(outputs, filter[1]);
  if (given == Layout::nchw && channels < least_relayout_channels &&
      (channels < least_channels_under_many_taps || taps < least_relayout_taps))
    return refuse("from nchw it pays only for wide groups, or under large filters");
  if (given == Layout::nhwc && (outputs * filter[1] > 1 || taps < least_relayout_taps))
    return refuse("from nhwc it pays only for large depthwise filters");
  const Layout other = given == Layout::nchw ? Layout::nhwc : Layout::nchw;
  const Problem part = packed_in(other, problem);
  if (common_packed_layout(part) != other) return refuse("the layouts are the same");
  return {{Config{.parts = {part}, .is_detour = true}}};
}

// Applies bias and activation in passes of their own. In a half type the bias goes first, as the
// old output of the sums.
Offer split_epilogue(const Problem& problem) {
  if (!has_bias_or_activation(problem)) return refuse("there is no bias or activation");
  if (!common_packed_layout(problem)) return refuse("it applies after repack");
  Operands operands = operands_of(problem);
  Options options = problem.options();
  if (must_round_once(problem) && problem.bias()) {
    if (options.beta != 0) return refuse("it would round a bias and a beta twice");
    options.beta = 1;
  }
  operands.bias.reset();
  options.activation = Activation::none;
  const bool has_activation = problem.options().activation != Activation::none;
  return {{Config{.parts = {{problem.pass(), operands, options}}, .is_detour = has_activation}}};
}

// Moves the uneven or negative part of the padding into a copy of x.
Offer pad(const Problem& problem) {
  const Dims& before = problem.options().padding.before;
  const Dims after = evened_padding_after(problem);
  if (has_even_padding(problem)) return refuse("the padding is even");
  const auto layout = common_packed_layout(problem);
  if (!layout || has_bias_or_activation(problem)) {
    return refuse("it applies after repack and split_epilogue");
  }
  Dims shape = problem.x().shape;
  Dims even;
  for (int axis = 0; axis < before.size(); ++axis) {
    even.push_back(std::max<std::int64_t>(0, std::min(before[axis], after[axis])));
    shape[axis + 2] += before[axis] + after[axis] - 2 * even[axis];
  }
  Operands operands = operands_of(problem);
  Options options = problem.options();
  operands.x = TensorDesc::packed(problem.dtype(), shape, *layout);
  options.padding = even;
  if (problem.pass() == Pass::backward_data) {
    if (must_round_once(problem) && options.beta != 0 &&
        std::min(std::ranges::min(before), std::ranges::min(after)) < 0) {
      return refuse("it would round a cropped gradient twice");
    }
    leave_epilogue_to_copy(problem, operands, options);
  }
  return offer_part("", {problem.pass(), operands, options});
}

class Rewrite final : public Algorithm {
 public:
  using Rule = Offer (*)(const Problem&);

  Rewrite(std::string_view name, std::string version, Rule rule, CopyPlanner plan_copy,
          double copied_bytes_per_second)
      : name_(name),
        version_(std::move(version)),
        rule_(rule),
        plan_copy_(std::move(plan_copy)),
        copied_bytes_per_second_(copied_bytes_per_second) {}

  std::string_view name() const override { return name_; }
  std::string version() const override { return version_; }

  Offer make_offer(const Problem& problem) const override {
    if (const auto reason = refusal_to_convolve(problem)) return refuse(*reason);
    Offer offer = rule_(problem);
    for (Config& config : offer.configs) {
      config.likely_seconds = operand_bytes(problem) / copied_bytes_per_second_;
    }
    return offer;
  }

  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& parts) const override {
    return plan_staged(problem, config.parts.front(), parts.front(), plan_copy_);
  }

 private:
  std::string_view name_;
  std::string version_;
  Rule rule_;
  CopyPlanner plan_copy_;
  double copied_bytes_per_second_;
};

}  // namespace

void add_rewrites(Registry& registry, const CopyPlanner& plan_copy, double copied_bytes_per_second,
                  const std::string& version) {
  const auto add = [&](std::string_view name, Rewrite::Rule rule) {
    registry.push_back(
        std::make_unique<Rewrite>(name, version, rule, plan_copy, copied_bytes_per_second));
  };
  add("repack", repack);
  add("relayout", relayout);
  add("split_epilogue", split_epilogue);
  add("pad", pad);
}

std::optional<Layout> common_packed_layout(const Problem& problem) {
  for (const Layout layout : {Layout::nchw, Layout::nhwc}) {
    const auto fits = [&](Operand operand) {
      const TensorDesc& desc = *find_operand(problem, operand);
      return desc == TensorDesc::packed(desc.dtype, desc.shape, layout);
    };
    if (std::ranges::all_of(convolved_operands, fits)) return layout;
  }
  return std::nullopt;
}

bool has_even_padding(const Problem& problem) {
  const Dims& before = problem.options().padding.before;
  return evened_padding_after(problem) == before && std::ranges::min(before) >= 0;
}

}  // namespace faltung
