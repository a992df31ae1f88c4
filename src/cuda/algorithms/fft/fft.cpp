// Chooses the lengths of the transforms for long and large filters.
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/algorithms/fft/plan.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr int least_fft_taps = 16;
constexpr int most_fft_length = 1 << 26;
// The kernels count reals in ints.
constexpr double most_reals = 0x1p31 - 1;

// cuFFT is at its best on powers of two, and close to it with one more small factor.
int fast_length_from(int least) {
  const int power = static_cast<int>(std::bit_ceil(unsigned(least)));
  for (const int eighths : {5, 6}) {
    if (power >= 16 && power / 8 * eighths >= least) return power / 8 * eighths;
  }
  return power;
}

struct FftParams {
  std::array<int, 3> lengths;
};

class FftFamily final : public KernelFamilyOf<FftParams, FftLayout> {
 public:
  FftFamily(const Problem& problem, Correlation correlation, Config plain,
            const FftLibrary& library, const GpuLimits& limits)
      : problem_(problem),
        c_(std::move(correlation)),
        plain_(std::move(plain)),
        library_(library),
        limits_(limits) {}

  Naming naming() const override { return {"lengths={}x{}x{}", {}, most_fft_length}; }

  bool has_kernels_per_config() const override { return false; }

  // One tile for the whole image, and tiles of a few times the filter.
  std::vector<FftParams> configs() const override {
    std::vector<FftParams> all;
    for (const Index spans : {2, 4, 8, most_fft_length}) {
      FftParams& params = all.emplace_back();
      for (int axis = 0; axis < 3; ++axis) {
        const Window& window = c_.axes.at(axis);
        const Index span = window.position(0, window.taps - 1) + 1;
        const int whole = window.position(c_.out.image.space[axis] - 1, window.taps - 1) + 1;
        const auto tile = std::bit_ceil(unsigned(std::min<Index>(spans * span, most_fft_length)));
        params.lengths.at(axis) =
            window.taps == 1 ? 1 : std::min(int(tile), fast_length_from(whole));
      }
    }
    return all;
  }

 private:
  std::optional<FftLayout> layout_of(const FftParams& params) const override {
    FftLayout layout{params.lengths, {}, 0, {}};
    double length = 1;
    double tiles = c_.out.image.batch;
    int transformed_axes = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const Window& window = c_.axes.at(axis);
      const int spare = params.lengths.at(axis) - 1 - window.position(0, window.taps - 1);
      if (spare < 0) return std::nullopt;
      layout.outputs.at(axis) = spare / window.stride + 1;
      tiles *= ceil_div(c_.out.image.space[axis], layout.outputs.at(axis));
      length *= params.lengths.at(axis);
      transformed_axes += params.lengths.at(axis) > 1 ? 1 : 0;
    }
    const double filters = double(c_.out.image.channels) * c_.fan_in;
    const double images = tiles * (c_.in.image.channels + double(c_.out.image.channels));
    if ((filters + images) * length > most_reals) return std::nullopt;
    layout.tiles = static_cast<Index>(tiles);

    // Each real passes through memory as a patch and as a spectrum, and again for each axis.
    const Rates rates = limits_.rates;
    const double moving =
        (filters + images) * length * 8 * (10 + 4 * transformed_axes) / rates.bytes;
    const double multiplying = 16 * tiles * filters * length / rates.double_flops;
    const double transforming =
        2.5 * (filters + images) * length * std::log2(length) / rates.double_flops;
    layout.estimate = {
        1, {warp_size, 32}, {}, 14 * launch_seconds + std::max(moving, transforming) + multiplying};
    return layout;
  }

  ExecutablePtr plan_layout(Gpu& gpu, const FftLayout& layout) const override {
    const ExecutablePtr plain = make_depthwise(gpu)->plan(problem_, plain_, {});
    return plan_fft(gpu, library_, problem_, c_, layout,
                    std::static_pointer_cast<const GatedPlan>(plain));
  }

  const Problem& problem_;
  Correlation c_;
  Config plain_;
  const FftLibrary& library_;
  GpuLimits limits_;
};

}  // namespace

std::unique_ptr<const Algorithm> make_fft(Gpu& gpu, const FftLibrary& library) {
  const auto family_for = [library, &gpu](const Problem& problem,
                                          const GpuLimits& limits) -> FamilyOffer {
    const CorrelationOffer offered = offer_correlation(problem);
    const auto* c = std::get_if<Correlation>(&offered);
    if (c == nullptr) return std::get<std::string>(offered);
    if (!c->math.allow_transforms) return "it needs allow_transforms";
    if (c->taps() < least_fft_taps)
      return fmt::format("it takes filters of {} taps or more", least_fft_taps);
    if (std::string reason = library.absence(); !reason.empty()) return reason;
    const auto depthwise = make_depthwise(gpu);
    const Offer offer = depthwise->offer(problem);
    if (offer.configs.empty()) return "it falls back on depthwise, where " + offer.refusal;
    // A prepared filter cannot be read in place.
    const std::string& name = offer.configs.front().name;
    const auto plain = depthwise->find_config(problem, name.substr(0, name.find(",in_place")));
    if (!plain) return "it falls back on depthwise, which cannot pack this filter";
    return std::make_unique<FftFamily>(problem, *c, *plain, library, limits);
  };
  const std::initializer_list<std::string_view> uses{"cuda/algorithms/depthwise/",
                                                     "cuda/vendor/cufft"};
  return std::make_unique<RankedAlgorithm>(gpu, "fft", family_for, BlockParts{}, uses);
}

}  // namespace faltung::cuda
