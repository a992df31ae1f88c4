// A long filter on one channel, cut along the first spatial axis. Segments of the outputs count as
// groups that share the filter, so that a transform fills a vector's lanes. Or the taps go in
// rounds, which shortens both transforms and plain sums.
#include "cpu/algorithms/algorithms.hpp"
#include "cpu/tiling/correlation.hpp"
#include "cpu/tiling/costs.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {
namespace {

constexpr Index segment_count = 8;
// A task adds this many results of a row.
constexpr Index partition_piece = 16384;

struct Cuts {
  Cuts(const Problem& problem, const Config& config)
      : segments(config.parameters.at(0)),
        outputs(ceil_div<Index>(problem.y().shape[2], segments)),
        taps(ceil_div<Index>(problem.w().shape[2], config.parameters.at(1))),
        rest(problem.w().shape[2] % taps) {}

  Index segments;
  // Along the axis, in a segment and in a round.
  Index outputs;
  Index taps;
  // The taps of a last round that has fewer.
  Index rest;
};

Index inputs_under(const Problem& problem, Index outputs, Index taps) {
  const Options& options = problem.options();
  return checked_add(checked_mul(outputs - 1, options.stride[0]),
                     (taps - 1) * options.dilation[0] + 1);
}

// x with the padding of the axis, and more zeros to fill the last segment.
TensorDesc padded_image(const Problem& problem, const Cuts& cuts) {
  Dims shape = problem.x().shape;
  shape[2] = inputs_under(problem, cuts.segments * cuts.outputs, problem.w().shape[2]);
  return TensorDesc::packed(problem.dtype(), shape);
}

// One round of one group, into a packed result.
Problem part_of(const Problem& problem, const Cuts& cuts, Index taps) {
  const Options& whole = problem.options();
  TensorDesc x = padded_image(problem, cuts);
  TensorDesc w = problem.w();
  Dims y = problem.y().shape;
  x.shape[1] = cuts.segments;
  x.shape[2] = inputs_under(problem, cuts.outputs, taps);
  x.strides[1] = cuts.segments == 1 ? 0 : cuts.outputs * whole.stride[0] * x.strides[2];
  w.shape[0] = y[1] = y[1] / whole.groups * cuts.segments;
  w.shape[2] = taps;
  if (cuts.segments > 1) w.strides[0] = 0;
  y[2] = cuts.outputs;
  x.alignment = w.alignment = static_cast<int>(size_of(x.dtype));
  Options options{whole.stride, whole.padding, whole.dilation, cuts.segments, whole.flip};
  options.padding.before[0] = options.padding.after[0] = 0;
  options.math = whole.math;
  return {Pass::forward, {x, w, TensorDesc::packed(x.dtype, y)}, options};
}

template <class Real>
class PartitionPlan final : public Executable {
 public:
  PartitionPlan(const Problem& problem, const Config& config, std::vector<ExecutablePtr> parts)
      : problem_(problem),
        cuts_(problem, config),
        padded_(padded_image(problem, cuts_)),
        correlation_(problem),
        part_result_(config.parts.front().y()),
        parts_(std::move(parts)),
        packer_(problem.dtype(), problem.dtype()),
        team_{threads_for(problem)} {
    std::size_t most_bytes = 0;
    for (const ExecutablePtr& part : parts_)
      most_bytes = std::max(most_bytes, part->workspace_bytes());
    const double results = double(part_result_.element_count());
    team_.shared.reserve(double(most_bytes), 1);
    image_ = team_.shared.reserve(double(padded_.element_count()), sizeof(Real));
    terms_ = team_.shared.reserve(results, sizeof(Real));
    sums_ = team_.shared.reserve(cuts_.taps < problem.w().shape[2] ? results : 0, sizeof(double));
  }

  std::size_t workspace_bytes() const override { return team_.workspace_bytes(); }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    const Parties parties = correlation_.bind(tensors);
    copy_padded(parties.image, image_.in(workspace));
    const Options& options = problem_.options();
    const Index all_taps = problem_.w().shape[2];
    for (Index group = 0; group < options.groups; ++group) {
      for (Index first = 0; first < all_taps; first += cuts_.taps) {
        const Index taps = std::min(cuts_.taps, all_taps - first);
        const Index tap = options.flip ? all_taps - first - taps : first;
        const Index in_image =
            group * padded_.strides[1] + first * options.dilation[0] * padded_.strides[2];
        const Index in_filter =
            group * parties.filter.stride[group_axis] + tap * problem_.w().strides[2];
        parts_[taps < cuts_.taps ? 1 : 0]->run(
            {.x = (image_.in(workspace) + in_image).address,
             .w = static_cast<const Real*>(tensors.w) + in_filter,
             .out = terms_.in(workspace).address},
            workspace, stream);
        add_terms(parties, group, first == 0, first + taps == all_taps, workspace);
      }
    }
  }

 private:
  void copy_padded(const Volume& from, Pointer to) const {
    const int axis = x_axis + 3 - padded_.shape.size();
    Window window{.count = from.size};
    window.first[axis] = -problem_.options().padding.before[0];
    window.count[axis] = padded_.shape[2];
    packer_.load(from, window, {{outer_axis, group_axis, channel_axis, z_axis, y_axis, x_axis}},
                 to);
  }

  void add_terms(const Parties& parties, Index group, bool is_first, bool is_last,
                 void* workspace) const {
    const Volume& result = parties.result;
    const Index width = result.size[x_axis];
    const Index pieces = ceil_div(width, partition_piece);
    const Index rows = problem_.y().element_count() / problem_.options().groups / width;
    team_.for_each_task(rows * pieces, workspace, [&](Index number, void* /*scratch*/) {
      const Index row = number / pieces;
      const Index begin = number % pieces * partition_piece;
      const Index sample_rows = rows / result.size[outer_axis];
      const Index start = row / sample_rows * part_result_.strides[0] + row % sample_rows * width;
      const Real* const terms = terms_.in(workspace).as<Real>() + start;
      auto* const sums = sums_.in(workspace).as<double>();
      Real* line = result.data.as<Real>() + group * result.stride[group_axis];
      double bias = 0;
      for (Index rest = row; const Axis axis : {y_axis, z_axis, channel_axis, outer_axis}) {
        const Index place = std::exchange(rest, rest / result.size[axis]) % result.size[axis];
        line += place * result.stride[axis];
        if (const auto& given = parties.bias; given && axis == channel_axis)
          bias = given->data.read(group * given->stride[group_axis] + place * given->stride[axis]);
      }
      for (Index at = begin; at < std::min(width, begin + partition_piece); ++at) {
        const double sum = (is_first ? 0 : sums[start + at]) + terms[at];
        if (is_last) {
          finish(correlation_.epilogue, sum, bias, line[at * result.stride[x_axis]]);
        } else {
          sums[start + at] = sum;
        }
      }
    });
  }

  Problem problem_;
  Cuts cuts_;
  TensorDesc padded_;
  Correlation correlation_;
  TensorDesc part_result_;
  std::vector<ExecutablePtr> parts_;
  TilePacker packer_;
  Team team_;
  Ledger::Entry image_;
  Ledger::Entry terms_;
  Ledger::Entry sums_;
};

class Partition final : public Algorithm {
 public:
  Partition(Index least_terms, Index most_terms)
      : least_terms_(least_terms), most_terms_(most_terms) {}

  std::string_view name() const override { return "partition"; }
  std::string version() const override { return version_with({"cpu/algorithms/partition"}); }

  Offer make_offer(const Problem& problem) const override {
    if (const auto reason = refusal_to_convolve(problem)) return refuse(*reason);
    if (problem.pass() != Pass::forward) return refuse("it has only the forward pass");
    if (problem.w().shape[1] != 1) return refuse("a group reads more than one channel");
    if (size_of(problem.dtype()) < sizeof(float))
      return refuse("a half type would be rounded twice");
    const double terms = count_terms(problem);
    const Options& options = problem.options();
    const Dims& y = problem.y().shape;
    Offer offer;
    if (terms >= double(least_terms_) && options.math.allow_transforms && y[1] == options.groups &&
        2 * options.groups < segment_count && y[2] >= segment_count)
      offer.configs.push_back({"outputs", {segment_count, 1}});
    if (const Index taps = problem.w().shape[2]; terms > double(most_terms_) && taps > 1) {
      const Index most_taps =
          std::max<Index>(1, most_terms_ / (problem.w().element_count() / y[1] / taps));
      offer.configs.push_back({"taps", {1, ceil_div(taps, most_taps)}});
    }
    for (Config& config : offer.configs) add_parts(problem, config);
    return offer.configs.empty() ? refuse("the filter is short, or the channels fill a vector")
                                 : offer;
  }

  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& parts) const override {
    if (problem.dtype() == DType::f64)
      return std::make_shared<PartitionPlan<double>>(problem, config, parts);
    return std::make_shared<PartitionPlan<float>>(problem, config, parts);
  }

 private:
  static void add_parts(const Problem& problem, Config& config) {
    const Cuts cuts(problem, config);
    config.parts.push_back(part_of(problem, cuts, cuts.taps));
    if (cuts.rest > 0) config.parts.push_back(part_of(problem, cuts, cuts.rest));
    const double rounds = double(problem.w().shape[2]) / double(cuts.taps);
    config = estimated(config, double(padded_image(problem, cuts).element_count()) +
                                   2 * rounds * double(problem.y().element_count()));
    config.part_runs = double(problem.options().groups) * std::floor(rounds);
  }

  Index least_terms_;
  Index most_terms_;
};

}  // namespace

std::unique_ptr<const Algorithm> make_partition(Index least_terms, Index most_terms) {
  return std::make_unique<Partition>(least_terms, most_terms);
}

}  // namespace faltung::cpu
