// The host side of normalize.cuh.
#include <fmt/core.h>

#include <algorithm>

#include "cuda/algorithms/algorithms.hpp"
#include "cuda/streaming/pixel_walk.hpp"
#include "cuda/streaming/streaming.hpp"
#include "cuda/streaming/totals.hpp"
#include "cuda/tiling/correlation.hpp"

namespace faltung::cuda {
namespace {

constexpr std::string_view normalize_header = "streaming/normalize.cuh";

// One wave of blocks leaves the fewest moments to add up. Longer chains would lose accuracy in f32.
constexpr StripSizes summing_strips{3, 16, 512};
// A strip this long takes less time than a further launch.
constexpr Index longest_single_strip = 48;

// The sums over slices, and their totals unless one slice gives the means.
class MomentPass {
 public:
  /// For `groups` as in ImageStatistics.
  MomentPass(Gpu& gpu, TensorDesc x, Index groups, double epsilon) {
    if (groups == 0)
      x = {x.dtype, as_one_image(x), {x.element_count(), 1, x.shape[1]}, x.alignment};
    load_sums(gpu, x, walk_over(gpu, x, run_along(x, 1), summing_strips), true);
    totals_.emplace(gpu, layout_of(x), groups, TotalKind::statistics, DType::f32, epsilon);
  }

  /// For the mean of each sample's channels.
  MomentPass(Gpu& gpu, const TensorDesc& x) {
    WalkLaunch launch = walk_over(gpu, x, run_along(x, 1), summing_strips);
    if (launch.walk.pixels <= longest_single_strip * launch.walk.rows)
      launch = walk_over(gpu, x, run_along(x, 1), {1, longest_single_strip, longest_single_strip});
    load_sums(gpu, x, launch, false);
    if (launch.walk.slices.value > 1)
      totals_.emplace(gpu, layout_of(x), x.shape[1], TotalKind::statistics, x.dtype);
  }

  std::size_t moment_bytes() const { return totals_ ? totals_->moment_bytes() : 0; }

  void run(const void* x, void* moments, void* means, void* variances, Stream stream,
           GroupStatistics* statistics = nullptr) const {
    const MomentArguments arguments{x, launch_.walk,
                                    totals_ ? totals_->array_at(moments) : MomentArray(), means};
    sum_(launch_.blocks, &arguments, stream);
    if (totals_) totals_->write(arguments.moments, means, variances, stream, statistics);
  }

 private:
  void load_sums(Gpu& gpu, const TensorDesc& x, const WalkLaunch& launch, bool has_squares) {
    launch_ = launch;
    sum_ = gpu.load(
        {normalize_header,
         fmt::format("sum_slices<{}, {}, {}>", device_type(x.dtype), run_along(x, 1), has_squares),
         "MomentArguments", streaming_threads, summing_strips.blocks_per_multiprocessor, 0,
         !has_squares});
  }

  MomentLayout layout_of(const TensorDesc& x) const {
    return {x.shape[0], x.shape[1], launch_.walk.slices.value,
            double(x.shape[0] * launch_.walk.pixels)};
  }

  WalkLaunch launch_{};
  Kernel sum_;
  std::optional<MomentTotals> totals_;
};

}  // namespace

StreamingPass plan_pass(Gpu& gpu, const Normalization& norm) {
  std::optional<MomentPass> moments;
  if (norm.groups > 0) moments.emplace(gpu, norm.x, norm.groups, norm.epsilon);
  const int run = std::min(run_along(norm.x, 1), run_along(norm.y, 1));
  const WalkLaunch launch = walk_over(gpu, norm.x, run, applying_strips);
  const NormalizeArguments planned{nullptr,
                                   nullptr,
                                   launch.walk,
                                   nullptr,
                                   int(norm.groups),
                                   divisor_of(norm.x.shape[1] / std::max<Index>(norm.groups, 1)),
                                   coefficients_of(norm.scale),
                                   coefficients_of(norm.shift),
                                   float(norm.slope)};
  const Kernel kernel = gpu.load(
      {normalize_header,
       fmt::format("normalize<{}, {}, {}>", device_type(norm.x.dtype), run, int(norm.activation)),
       "NormalizeArguments", streaming_threads, 4, 0, true});
  // The statistics follow the moments.
  const std::size_t offset = moments ? moments->moment_bytes() : 0;
  return {offset + norm.x.shape[0] * norm.groups * sizeof(GroupStatistics),
          [=, blocks = launch.blocks](Addresses addresses, void* workspace, Stream stream) {
            NormalizeArguments arguments = planned;
            arguments.x = addresses.front();
            arguments.y = const_cast<void*>(addresses.back());
            // One that is absent is not read.
            arguments.scale.data = addresses[1];
            arguments.shift.data = addresses[addresses.size() - 2];
            if (moments) {
              auto* const statistics =
                  reinterpret_cast<GroupStatistics*>(static_cast<char*>(workspace) + offset);
              moments->run(arguments.x, workspace, nullptr, nullptr, stream, statistics);
              arguments.statistics = statistics;
            }
            kernel(blocks, &arguments, stream);
          }};
}

StreamingPass plan_pass(Gpu& gpu, const ImageMean& mean) {
  const MomentPass moments(gpu, mean.x);
  return {moments.moment_bytes(), [moments](Addresses addresses, void* workspace, Stream stream) {
            moments.run(addresses[0], workspace, const_cast<void*>(addresses[1]), nullptr, stream);
          }};
}

StreamingPass plan_pass(Gpu& gpu, const ImageStatistics& statistics) {
  const MomentPass moments(gpu, statistics.x, statistics.groups, 0);
  return {moments.moment_bytes(), [moments](Addresses addresses, void* workspace, Stream stream) {
            moments.run(addresses[0], workspace, const_cast<void*>(addresses[1]),
                        const_cast<void*>(addresses[2]), stream);
          }};
}

}  // namespace faltung::cuda
