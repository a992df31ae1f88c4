// One channel under a large filter, by one transform of the whole signal in f64. As in the result
// guard, a result stands if it is large beside the transform's error. Data for which too few are
// goes to the transforms in tiles, which confine a NaN or a spike.
#include <fmt/core.h>

#include <cstring>
#include <numeric>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/algorithms/transformed/fallback.hpp"
#include "cpu/algorithms/transformed/flat_signal.hpp"
#include "problem/accuracy.hpp"

namespace faltung::cpu {
namespace {

// The workspace has 24 bytes for each value.
constexpr double most_flat_values = 1 << 25;
// From here on, the groups fill the lanes of the transforms in tiles.
constexpr Index most_whole_groups = 7;
// A task takes this many values of a row.
constexpr Index flat_piece = 16384;

double cycles_for_transforms(const FlatSignal& flat) {
  const auto length = static_cast<double>(flat.length());
  return length * (12 + 1.5 * std::log2(length));
}

std::vector<double> list_twiddles(const FlatSignal& flat) {
  const Index order = 2 * flat.length();
  std::vector<double> twiddles((panel_width + flat.columns / panel_width) * 2 * flat.rows);
  for (Index row = 0; row < flat.rows; ++row) {
    // The quarter turn makes the product wrap around with a change of sign.
    const Index power = 4 * frequency_at(row, flat.rows) - 1;
    for (Index number = 0; 2 * number * flat.rows < std::ssize(twiddles); ++number) {
      const Index column = number < panel_width ? number : (number - panel_width) * panel_width;
      const double angle = -2 * std::numbers::pi *
                           std::remainder(double(power * column), double(order)) / double(order);
      twiddles[2 * number * flat.rows + row] = std::cos(angle);
      twiddles[(2 * number + 1) * flat.rows + row] = std::sin(angle);
    }
  }
  return twiddles;
}

class WholeFftPlan final : public Executable {
 public:
  WholeFftPlan(const Problem& problem, double cache_bytes)
      : correlation_(problem),
        flat_(correlation_),
        filter_length_(round_up(flat_.reach, flat_.columns)),
        limit_(wide_transform_error(problem) / summation_bound(problem)),
        column_roots_(list_roots<double>(2 * flat_.rows)),
        row_roots_(list_roots<double>(flat_.columns)),
        twiddles_(list_twiddles(flat_)),
        fallback_(problem, cache_bytes, true),
        team_{threads_for(problem)} {
    const auto length = static_cast<double>(flat_.length());
    image_ = team_.shared.reserve(length, sizeof(float));
    filter_ = team_.shared.reserve(double(filter_length_), sizeof(float));
    sums_ = team_.shared.reserve(length, sizeof(float));
    image_spectrum_ = team_.shared.reserve(length, sizeof(double));
    filter_spectrum_ = team_.shared.reserve(length, sizeof(double));
    measures_ = team_.shared.reserve(double(panels()), sizeof(SignalMeasures));
    team_.own.reserve(double(2 * flat_.rows * panel_width), sizeof(double));
  }

  std::size_t workspace_bytes() const override {
    return std::max(team_.workspace_bytes(), fallback_.plan->workspace_bytes());
  }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    const Parties parties = correlation_.bind(tensors);
    if (may_hold_only_integers(parties.image, parties.filter, DType::f32) ||
        !convolve(parties, workspace))
      fallback_.plan->run(tensors, workspace, stream);
  }

 private:
  // The results of one group of one sample.
  struct Results {
    Volume tensor;
    double bias;
    /// Those of a smaller magnitude are in doubt.
    float least;
  };

  static Volume signal_of(Volume tensor, Index sample, Index group) {
    tensor.data =
        tensor.data + (sample * tensor.stride[outer_axis] + group * tensor.stride[group_axis]);
    return tensor;
  }

  static float* address_in(const Volume& signal, const Coordinates& at) {
    float* address = signal.data.as<float>();
    for (const Axis axis : spatial_axes) address += at[axis] * signal.stride[axis];
    return address;
  }

  Index panels() const { return flat_.columns / panel_width; }

  // False if it gives up, with any results written.
  bool convolve(const Parties& parties, void* workspace) const {
    const FourStep shape{flat_.rows, flat_.columns, column_roots_.data(), row_roots_.data(),
                         twiddles_.data()};
    auto* const image = image_spectrum_.in(workspace).as<double>();
    auto* const filter = filter_spectrum_.in(workspace).as<double>();
    const auto start_transform = [&](const Volume& signal, float* flat, Index length,
                                     double* spectrum) {
      flatten(signal, flat, length, workspace);
      return measure_panels(workspace, [&](Index panel, double* scratch) {
        return kernels_.columns(shape, flat, length, panel, spectrum, scratch);
      });
    };
    for (Index group = 0; group < parties.result.size[group_axis]; ++group) {
      const SignalMeasures taps =
          start_transform(reversed_filter(parties.filter, group), filter_.in(workspace).as<float>(),
                          filter_length_, filter);
      const double bias =
          parties.bias ? parties.bias->data.read(group * parties.bias->stride[group_axis]) : 0;
      for (Index sample = 0; sample < parties.result.size[outer_axis]; ++sample) {
        const SignalMeasures pixels =
            start_transform(signal_of(parties.image, sample, group),
                            image_.in(workspace).as<float>(), flat_.length(), image);
        // This bounds each sum, which has to fit an f32. NaN fails it too.
        if (!(std::sqrt(pixels.energy * taps.energy) < 1e38)) return false;
        team_.for_each_task(flat_.rows / panel_width, workspace, [&](Index panel, void*) {
          kernels_.multiply_rows(shape, panel, image, filter, sample > 0);
        });
        const SignalMeasures sums = measure_panels(workspace, [&](Index panel, double* scratch) {
          return kernels_.columns_back(shape, image, panel, sums_.in(workspace).as<float>(),
                                       scratch);
        });
        const double least = limit_ * (pixels.peak * std::sqrt(taps.energy) + sums.peak);
        const Results results{signal_of(parties.result, sample, group), bias,
                              std::max(float(least), std::numeric_limits<float>::min())};
        if (const Index doubts = deliver(results, workspace);
            doubts > 0 && !repair(results, doubts, workspace))
          return false;
      }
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

  template <class Run>
  SignalMeasures measure_panels(void* workspace, const Run& run) const {
    const std::span measures(measures_.in(workspace).as<SignalMeasures>(), panels());
    team_.for_each_task(panels(), workspace, [&](Index panel, void* scratch) {
      measures[panel] = run(panel, static_cast<double*>(scratch));
    });
    SignalMeasures all;
    for (const SignalMeasures& one : measures)
      all = {all.energy + one.energy, std::max(all.peak, one.peak)};
    return all;
  }

  void flatten(const Volume& signal, float* flat, Index length, void* workspace) const {
    for_each_piece({1, 1, 1, length}, workspace, [&](const Coordinates& first, Index count) {
      std::fill_n(flat + first[x_axis], count, 0.F);
    });
    for_each_piece(signal.size, workspace, [&](const Coordinates& first, Index count) {
      const float* const from = address_in(signal, first);
      float* const to = flat + flat_.offset_of(first);
      const Index stride = signal.stride[x_axis];
      for (Index at = 0; at < count; ++at) to[at] = from[at * stride];
    });
  }

  // Returns how many are in doubt.
  Index deliver(const Results& results, void* workspace) const {
    const EpilogueOp& epilogue = correlation_.epilogue;
    const bool is_plain =
        epilogue.alpha == 1 && results.bias == 0 && epilogue.activation == Activation::none;
    const Index stride = results.tensor.stride[x_axis];
    std::atomic<Index> doubts = 0;
    for_each_piece(results.tensor.size, workspace, [&](const Coordinates& first, Index count) {
      const float* const sums =
          sums_.in(workspace).as<float>() + flat_.first_result + flat_.offset_of(first);
      float* const to = address_in(results.tensor, first);
      if (is_plain && stride == 1) {
        std::copy_n(sums, count, to);
      } else {
        for (Index at = 0; at < count; ++at)
          finish(epilogue, sums[at], results.bias, to[at * stride]);
      }
      if (const int found = count_under(results.least, sums, count)) doubts += found;
    });
    return doubts;
  }

  static int count_under(float least, const float* sums, Index count) {
    int found = 0;
    for (Index at = 0; at < count; ++at) found += std::abs(sums[at]) < least ? 1 : 0;
    return found;
  }

  // Gives a window of zeros 0, and sums the other results in doubt plainly. False if those would
  // take longer than the transforms have.
  bool repair(const Results& results, Index doubts, void* workspace) const {
    const Coordinates& taps = correlation_.shapes.filter.size;
    const double terms = pixels_in(taps);
    const auto most = static_cast<Index>(cycles_for_transforms(flat_) / (2 * terms));
    const float* const image = image_.in(workspace).as<float>();
    // For each position, how many values before it are not 0.
    std::int32_t* active = nullptr;
    if (double(doubts) * terms > double(flat_.length())) {
      active = image_spectrum_.in(workspace).as<std::int32_t>();
      active[0] = 0;
      std::transform_inclusive_scan(image, image + flat_.length(), active + 1, std::plus(),
                                    [](float value) { return value == 0 ? 0 : 1; });
    }
    std::atomic<Index> summed = 0;
    for_each_piece(results.tensor.size, workspace, [&](const Coordinates& first, Index count) {
      const Index start = flat_.first_result + flat_.offset_of(first);
      const float* const sums = sums_.in(workspace).as<float>();
      if (summed > most || count_under(results.least, sums + start, count) == 0) return;
      float* to = address_in(results.tensor, first);
      for (Index at = start; at < start + count; ++at, to += results.tensor.stride[x_axis]) {
        if (std::abs(sums[at]) >= results.least) continue;
        const bool is_zero =
            active != nullptr && active[at + 1] == active[std::max<Index>(at + 1 - flat_.reach, 0)];
        if (!is_zero && ++summed > most) return;
        finish(correlation_.epilogue, is_zero ? 0 : sum_plainly(at, workspace), results.bias, *to);
      }
    });
    return summed <= most;
  }

  double sum_plainly(Index position, void* workspace) const {
    const Coordinates& taps = correlation_.shapes.filter.size;
    const float* const image = image_.in(workspace).as<float>();
    const float* const filter = filter_.in(workspace).as<float>();
    double sum = 0;
    for (Index row = 0; row < taps[z_axis] * taps[y_axis]; ++row) {
      const Index first = flat_.offset_of({0, row / taps[y_axis], row % taps[y_axis]});
      for (Index tap = first; tap < std::min(first + taps[x_axis], position + 1); ++tap)
        sum += double(filter[tap]) * double(image[position - tap]);
    }
    return sum;
  }

  Correlation correlation_;
  FlatSignal flat_;
  Index filter_length_;
  double limit_;
  std::vector<double> column_roots_;
  std::vector<double> row_roots_;
  std::vector<double> twiddles_;
  FourStepKernels kernels_ = four_step_kernels();
  Fallback fallback_;
  Team team_;
  Ledger::Entry image_;
  Ledger::Entry filter_;
  Ledger::Entry sums_;
  Ledger::Entry image_spectrum_;
  Ledger::Entry filter_spectrum_;
  Ledger::Entry measures_;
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
    if (problem.dtype() != DType::f32) return refuse("the type is not f32");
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
    return {signals * cycles_for_transforms(flat) / threads_for(problem),
            double(2 * flat.rows * panel_width * Index{sizeof(double)}),
            [problem, bytes = cache_bytes()] {
              return std::make_shared<WholeFftPlan>(problem, bytes);
            }};
  }

  Index least_terms_;
};

}  // namespace

std::unique_ptr<const Algorithm> make_whole_fft(double cache_bytes, Index least_terms) {
  return std::make_unique<WholeFft>(cache_bytes, least_terms);
}

}  // namespace faltung::cpu
