// One channel under a large filter, by one transform of the whole signal in f64. A result stands if
// S is large beside the transform's error. In f32 the result's own magnitude is evidence enough,
// and in f64 a second convolution gives S. Data for which too few results stand goes to the
// transforms in tiles, which confine a NaN or a spike.
#include <fmt/core.h>

#include <numeric>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/algorithms/transformed/fallback.hpp"
#include "cpu/algorithms/transformed/flat_convolver.hpp"
#include "problem/accuracy.hpp"

namespace faltung::cpu {
namespace {

// The workspace has 24 bytes for each value, and 48 in f64.
constexpr double most_flat_values = 1 << 25;
// From here on, the groups fill the lanes of the transforms in tiles.
constexpr Index most_whole_groups = 7;
// A task takes this many values of a row.
constexpr Index flat_piece = 16384;

// As wide_transform_error, with a margin for the twiddle factors.
constexpr double four_step_error = 0x1p-47;

double cycles_for_transforms(const FlatSignal& flat, DType dtype) {
  const auto length = static_cast<double>(flat.length());
  return length * (12 + 1.5 * std::log2(length)) * (dtype == DType::f64 ? 2 : 1);
}

// The transforms must neither overflow nor underflow, and nor must a sum. NaN fails too.
template <class Real>
bool is_in_range(const SignalMeasures& image, const SignalMeasures& filter) {
  const auto is_tiny = [](const SignalMeasures& one) { return one.peak > 0 && one.peak < 1e-140; };
  return std::sqrt(image.energy) * std::sqrt(filter.energy) < (sizeof(Real) == 4 ? 1e38 : 1e280) &&
         !is_tiny(image) && !is_tiny(filter);
}

template <class Real>
class WholeFftPlan final : public Executable {
 public:
  WholeFftPlan(const Problem& problem, double cache_bytes)
      : correlation_(problem),
        flat_(correlation_),
        bound_(summation_bound(problem)),
        fallback_(problem, cache_bytes, true),
        team_{threads_for(problem)},
        convolver_(flat_, problem.dtype(), team_),
        signed_(convolver_.add_product(false)),
        evidence_(sizeof(Real) == sizeof(double) ? convolver_.add_product(true) : signed_),
        image_(team_.shared.reserve(double(flat_.length()), sizeof(Real))),
        filter_(team_.shared.reserve(double(flat_.filter_length()), sizeof(Real))) {}

  std::size_t workspace_bytes() const override {
    return std::max(team_.workspace_bytes(), fallback_.plan->workspace_bytes());
  }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    const Parties parties = correlation_.bind(tensors);
    bool is_done = !may_hold_only_integers(parties.image, parties.filter, correlation_.dtype);
    for (Index group = 0; is_done && group < parties.result.size[group_axis]; ++group)
      is_done = convolve(parties, group, workspace);
    if (!is_done) fallback_.plan->run(tensors, workspace, stream);
  }

 private:
  // Those of one group of one sample.
  struct Results {
    Volume tensor;
    double bias;
    /// With less evidence, a result is in doubt.
    Real least;
  };

  static Volume signal_of(Volume tensor, Index sample, Index group) {
    tensor.data =
        tensor.data + (sample * tensor.stride[outer_axis] + group * tensor.stride[group_axis]);
    return tensor;
  }

  static Real* address_in(const Volume& signal, const Coordinates& at) {
    Real* address = signal.data.as<Real>();
    for (const Axis axis : spatial_axes) address += at[axis] * signal.stride[axis];
    return address;
  }

  // False if it gives up, with any results written.
  bool convolve(const Parties& parties, Index group, void* workspace) const {
    const Pointer image = image_.in(workspace);
    const Pointer filter = filter_.in(workspace);
    flatten(reversed_filter(parties.filter, group), filter, flat_.filter_length(), workspace);
    const SignalMeasures taps = convolver_.take_filter(signed_, filter, workspace);
    if (evidence_.takes_magnitudes) convolver_.take_filter(evidence_, filter, workspace);
    const double bias =
        parties.bias ? parties.bias->data.read(group * parties.bias->stride[group_axis]) : 0;
    for (Index sample = 0; sample < parties.result.size[outer_axis]; ++sample) {
      flatten(signal_of(parties.image, sample, group), image, flat_.length(), workspace);
      const auto [pixels, sums] = convolver_.convolve(signed_, image, sample == 0, workspace);
      if (!is_in_range<Real>(pixels, taps)) return false;
      const double typical = pixels.peak * std::sqrt(taps.energy);
      const auto error_of = [&](const SignalMeasures& one) {
        return four_step_error * (typical + one.peak) + tone_error(correlation_) * typical;
      };
      double least = error_of(sums) / bound_;
      if (evidence_.takes_magnitudes)
        least += error_of(convolver_.convolve(evidence_, image, sample == 0, workspace).sums);
      const Results results{signal_of(parties.result, sample, group), bias,
                            std::max(Real(least), std::numeric_limits<Real>::min())};
      const Index doubts = deliver(results, workspace);
      if (doubts > 0 && !repair(results, doubts, workspace)) return false;
    }
    return true;
  }

  Volume reversed_filter(const Volume& filter, Index group) const {
    Volume taps = signal_of(filter, 0, group);
    for (const Axis axis : spatial_axes) {
      const CorrelationAxis& along = correlation_.along(axis);
      const Index last = along.phases[0].first_tap + (taps.size[axis] - 1) * along.filter_step;
      taps.data = taps.data + last * taps.stride[axis];
      taps.stride[axis] *= -along.filter_step;
    }
    return taps;
  }

  // Calls `visit(first, count)` for pieces of the rows.
  template <class Visit>
  void for_each_piece(const Coordinates& size, void* workspace, const Visit& visit) const {
    const Index pieces = ceil_div(size[x_axis], flat_piece);
    team_.for_each_task(size[z_axis] * size[y_axis] * pieces, workspace, [&](Index number, void*) {
      const Index row = number / pieces;
      const Index x = number % pieces * flat_piece;
      visit(Coordinates{0, row / size[y_axis], row % size[y_axis], x},
            std::min(flat_piece, size[x_axis] - x));
    });
  }

  void flatten(const Volume& signal, Pointer flat, Index length, void* workspace) const {
    for_each_piece({1, 1, 1, length}, workspace, [&](const Coordinates& first, Index count) {
      std::fill_n(flat.as<Real>() + first[x_axis], count, Real{0});
    });
    for_each_piece(signal.size, workspace, [&](const Coordinates& first, Index count) {
      const Real* const from = address_in(signal, first);
      Real* const to = flat.as<Real>() + flat_.offset_of(first);
      const Index stride = signal.stride[x_axis];
      for (Index at = 0; at < count; ++at) to[at] = from[at * stride];
    });
  }

  const Real* sums_at(const FlatConvolver::Product& product, const Coordinates& result,
                      void* workspace) const {
    return product.sums.in(workspace).as<Real>() + flat_.first_result + flat_.offset_of(result);
  }

  static int count_under(Real least, const Real* evidence, Index count) {
    int found = 0;
    for (Index at = 0; at < count; ++at) found += std::abs(evidence[at]) < least ? 1 : 0;
    return found;
  }

  // Returns how many are in doubt.
  Index deliver(const Results& results, void* workspace) const {
    const Epilogue& epilogue = correlation_.epilogue;
    const bool is_plain =
        epilogue.alpha == 1 && results.bias == 0 && epilogue.activation == Activation::none;
    const Index stride = results.tensor.stride[x_axis];
    std::atomic<Index> doubts = 0;
    for_each_piece(results.tensor.size, workspace, [&](const Coordinates& first, Index count) {
      const Real* const sums = sums_at(signed_, first, workspace);
      Real* const to = address_in(results.tensor, first);
      if (is_plain && stride == 1) {
        std::copy_n(sums, count, to);
      } else {
        for (Index at = 0; at < count; ++at)
          finish(epilogue, sums[at], results.bias, to[at * stride]);
      }
      if (const int found = count_under(results.least, sums_at(evidence_, first, workspace), count))
        doubts += found;
    });
    return doubts;
  }

  // For each position of the image, how many values before it are not 0.
  const std::int32_t* count_active(void* workspace) const {
    const Real* const image = image_.in(workspace).as<Real>();
    auto* const counts = convolver_.spare_room(workspace).as<std::int32_t>();
    counts[0] = 0;
    std::transform_inclusive_scan(image, image + flat_.length(), counts + 1, std::plus(),
                                  [](Real value) { return value == 0 ? 0 : 1; });
    return counts;
  }

  // Gives a window of zeros 0, and sums the other results in doubt plainly. False if those would
  // take longer than the transforms have.
  bool repair(const Results& results, Index doubts, void* workspace) const {
    const auto most_terms =
        static_cast<Index>(cycles_for_transforms(flat_, correlation_.dtype) / 4);
    const bool are_many =
        double(doubts) * pixels_in(correlation_.shapes.filter.size) > double(flat_.length());
    const std::int32_t* const active = are_many ? count_active(workspace) : nullptr;
    std::atomic<Index> terms = 0;
    for_each_piece(results.tensor.size, workspace, [&](Coordinates result, Index count) {
      const Real* const evidence = sums_at(evidence_, result, workspace);
      if (terms > most_terms || count_under(results.least, evidence, count) == 0) return;
      for (Index at = 0; at < count; ++at, ++result[x_axis]) {
        if (std::abs(evidence[at]) >= results.least) continue;
        const Index end = flat_.first_result + flat_.offset_of(result) + 1;
        double sum = 0;
        if (!are_many || active[end] != active[std::max<Index>(end - flat_.reach, 0)]) {
          const Window taps = taps_inside(result);
          terms += static_cast<Index>(pixels_in(taps.count));
          if (terms > most_terms) return;
          sum = sum_plainly(end - 1, taps, workspace);
        }
        finish(correlation_.epilogue, sum, results.bias, *address_in(results.tensor, result));
      }
    });
    return terms <= most_terms;
  }

  // Those of the reversed filter that meet the image, not its padding.
  Window taps_inside(const Coordinates& result) const {
    Window taps;
    for (const Axis axis : spatial_axes) {
      const Phase& phase = correlation_.along(axis).phases[0];
      const Index last = result[axis] + phase.start + phase.taps - 1;
      taps.first[axis] = std::max<Index>(0, last + 1 - correlation_.shapes.image.size[axis]);
      taps.count[axis] = std::max<Index>(0, std::min(phase.taps, last + 1) - taps.first[axis]);
    }
    return taps;
  }

  // Equal terms all round one way, so they go in short chains.
  double sum_plainly(Index position, const Window& taps, void* workspace) const {
    constexpr Index chain = 256;
    const Real* const image = image_.in(workspace).as<Real>();
    const Real* const filter = filter_.in(workspace).as<Real>();
    long double total = 0;
    for (Index row = 0; row < taps.count[z_axis] * taps.count[y_axis]; ++row) {
      const Index first = flat_.offset_of(taps.first) +
                          flat_.offset_of({0, row / taps.count[y_axis], row % taps.count[y_axis]});
      for (Index tap = first; tap < first + taps.count[x_axis];) {
        double sum = 0;
        for (const Index end = std::min(tap + chain, first + taps.count[x_axis]); tap < end; ++tap)
          sum += double(filter[tap]) * double(image[position - tap]);
        total += sum;
      }
    }
    return static_cast<double>(total);
  }

  Correlation correlation_;
  FlatSignal flat_;
  double bound_;
  Fallback fallback_;
  Team team_;
  FlatConvolver convolver_;
  FlatConvolver::Product signed_;
  // Its sums' magnitudes bound S from below.
  FlatConvolver::Product evidence_;
  Ledger::Entry image_;
  Ledger::Entry filter_;
};

class WholeFft final : public EstimatedAlgorithm {
 public:
  WholeFft(double cache_bytes, Index least_terms)
      : EstimatedAlgorithm(cache_bytes), least_terms_(least_terms) {}

  std::string_view name() const override { return "whole_fft"; }
  // It falls back on any of the others.
  std::string version() const override { return version_with({"cpu/algorithms/"}); }

 private:
  Offer list_configs(const Problem& problem) const override {
    if (std::string reason = refusal_to_transform(problem); !reason.empty()) return refuse(reason);
    const Options& options = problem.options();
    if (problem.pass() == Pass::backward_filter) return refuse("it has no filter gradient");
    if (size_of(problem.dtype()) < sizeof(float)) return refuse("the type is not f32 or f64");
    if (problem.w().shape[1] != 1 || problem.w().shape[0] != options.groups)
      return refuse("a group has more than one channel");
    if (count_terms(problem) < double(least_terms_) || options.groups > most_whole_groups)
      return refuse("the filter is short, or the groups fill a vector");
    if (std::ranges::max(options.dilation) > 1) return refuse("the dilation is not 1");
    if (options.beta != 0) return refuse("its fallback could not find the old outputs for a beta");
    const Correlation correlation(problem);
    double values = 1;
    for (const Axis axis : spatial_axes) {
      const Index taps = correlation.shapes.filter.size[axis];
      const Index start = correlation.along(axis).phases[0].start;
      if (-start >= taps) return refuse("the padding is as long as the filter");
      values *= double(std::max(correlation.shapes.image.size[axis],
                                start + correlation.shapes.result.size[axis])) +
                double(taps - 1);
    }
    if (values > most_flat_values)
      return refuse(fmt::format("a signal has more than {} values", most_flat_values));
    return {{Config{}}};
  }

  PlanEstimate estimate(const Problem& problem, const Config& /*config*/) const override {
    const FlatSignal flat{Correlation(problem)};
    const double signals = double(problem.x().shape[0]) * double(problem.options().groups);
    return {signals * cycles_for_transforms(flat, problem.dtype()) / threads_for(problem),
            double(2 * flat.rows * panel_width * Index{sizeof(double)}),
            [problem, bytes = cache_bytes()]() -> ExecutablePtr {
              if (problem.dtype() == DType::f64)
                return std::make_shared<WholeFftPlan<double>>(problem, bytes);
              return std::make_shared<WholeFftPlan<float>>(problem, bytes);
            }};
  }

  Index least_terms_;
};

}  // namespace

std::unique_ptr<const Algorithm> make_whole_fft(double cache_bytes, Index least_terms) {
  return std::make_unique<WholeFft>(cache_bytes, least_terms);
}

}  // namespace faltung::cpu
