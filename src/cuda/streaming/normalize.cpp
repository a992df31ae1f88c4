// The host side of normalize.cuh.
#include <fmt/core.h>

#include <algorithm>

#include "cuda/algorithms/algorithms.hpp"
#include "cuda/streaming/arguments.hpp"
#include "cuda/streaming/streaming.hpp"
#include "cuda/tiling/correlation.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

constexpr std::string_view normalize_header = "streaming/normalize.cuh";

struct StripSizes {
  int blocks_per_multiprocessor;
  /// The pixels of a thread.
  Index least;
  Index most;
};

// One wave of blocks leaves the fewest moments to add up. Longer chains would lose accuracy in f32.
constexpr StripSizes summing_strips{3, 16, 512};
// Short strips balance the load, and each has to repay reading its coefficients.
constexpr StripSizes applying_strips{8, 4, 16};
// A strip this long takes less time than a further launch.
constexpr Index longest_single_strip = 48;
constexpr Index most_moments_for_a_warp = 256;

int run_in_image(const TensorDesc& image) {
  const int bytes = std::min(image.alignment, TensorDesc::full_alignment);
  return run_dividing(image.shape[1], bytes / int(size_of(image.dtype)));
}

struct WalkLaunch {
  PixelWalk walk;
  Index blocks;
};

WalkLaunch walk_over(const Gpu& gpu, const TensorDesc& x, int run, const StripSizes& sizes) {
  const Index images = x.shape[0];
  const auto channels = int(x.shape[1]);
  const Index pixels = x.element_count() / images / channels;
  const int tiles = ceil_div(channels / run, warp_size);
  const int lanes = ceil_div(channels / run, tiles);
  const int rows = streaming_threads / lanes;
  const Index wanted_slices = std::max<Index>(
      1, Index{sizes.blocks_per_multiprocessor} * gpu.limits().multiprocessors / (images * tiles));
  const Index strip = std::clamp(ceil_div(pixels, wanted_slices * rows), sizes.least, sizes.most);
  const Index slices = ceil_div(pixels, strip * rows);
  const Index blocks = checked_mul(images * tiles, slices);
  if (blocks > Gpu::most_blocks)
    reject("x has shape {}, expected a smaller one", to_string(x.shape));
  const auto even_slice = int(round_up<Index>(ceil_div(pixels, slices), rows));
  return {{channels, lanes, rows, even_slice, divisor_of(tiles), divisor_of(slices), pixels},
          blocks};
}

// Leaves the statistics of `groups` at the start of the workspace, or with 0 writes the means.
class MomentPass {
 public:
  MomentPass(Gpu& gpu, const TensorDesc& x, Index groups, double epsilon)
      : has_groups_(groups > 0) {
    const int run = run_in_image(x);
    WalkLaunch launch = walk_over(gpu, x, run, summing_strips);
    if (!has_groups_ && launch.walk.pixels <= longest_single_strip * launch.walk.rows)
      launch = walk_over(gpu, x, run, {1, longest_single_strip, longest_single_strip});
    const PixelWalk& walk = launch.walk;
    const Index group_channels = has_groups_ ? walk.channels / groups : 1;
    const Index all_groups = x.shape[0] * walk.channels / group_channels;
    arguments_ = {nullptr,
                  walk,
                  nullptr,
                  nullptr,
                  nullptr,
                  all_groups,
                  group_channels * walk.slices.value,
                  double(group_channels) * double(walk.pixels),
                  epsilon};
    summing_blocks_ = launch.blocks;
    const std::string_view type = device_type(x.dtype);
    sum_ =
        gpu.load({normalize_header, fmt::format("sum_slices<{}, {}, {}>", type, run, has_groups_),
                  "MomentArguments", streaming_threads, summing_strips.blocks_per_multiprocessor});
    if (!has_groups_ && walk.slices.value == 1) return;

    const bool takes_blocks = arguments_.group_moments > most_moments_for_a_warp;
    total_ = gpu.load({normalize_header, fmt::format("total_groups<{}, {}>", type, takes_blocks),
                       "MomentArguments", streaming_threads, 1, 0, true});
    total_blocks_ = ceil_div<Index>(all_groups, takes_blocks ? 1 : streaming_threads / warp_size);
    if (has_groups_)
      moments_offset_ =
          round_up<Index>(all_groups * Index{sizeof(GroupStatistics)}, sizeof(Moments));
    bytes_ = moments_offset_ +
             checked_mul(checked_mul(all_groups, arguments_.group_moments), sizeof(Moments));
  }

  std::size_t workspace_bytes() const { return bytes_; }

  void run(const void* x, void* means, void* workspace, Stream stream) const {
    MomentArguments arguments = arguments_;
    arguments.x = x;
    arguments.means = means;
    if (has_groups_) arguments.statistics = static_cast<GroupStatistics*>(workspace);
    if (total_blocks_ > 0)
      arguments.moments =
          reinterpret_cast<Moments*>(static_cast<char*>(workspace) + moments_offset_);
    sum_(summing_blocks_, &arguments, stream);
    if (total_blocks_ > 0) total_(total_blocks_, &arguments, stream);
  }

 private:
  bool has_groups_;
  MomentArguments arguments_{};
  Index summing_blocks_ = 0;
  Index total_blocks_ = 0;
  Index moments_offset_ = 0;
  std::size_t bytes_ = 0;
  Kernel sum_;
  Kernel total_;
};

}  // namespace

StreamingPass plan_pass(Gpu& gpu, const Normalization& norm) {
  std::optional<MomentPass> moments;
  if (norm.groups > 0) moments.emplace(gpu, norm.x, norm.groups, norm.epsilon);
  const int run = std::min(run_in_image(norm.x), run_in_image(norm.y));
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
       "NormalizeArguments", streaming_threads, 4, 0, moments.has_value()});
  return {moments ? moments->workspace_bytes() : 0,
          [=, blocks = launch.blocks](Addresses addresses, void* workspace, Stream stream) {
            NormalizeArguments arguments = planned;
            arguments.x = addresses.front();
            arguments.y = const_cast<void*>(addresses.back());
            // One that is absent is not read.
            arguments.scale.data = addresses[1];
            arguments.shift.data = addresses[addresses.size() - 2];
            if (moments) {
              moments->run(arguments.x, nullptr, workspace, stream);
              arguments.statistics = static_cast<const GroupStatistics*>(workspace);
            }
            kernel(blocks, &arguments, stream);
          }};
}

StreamingPass plan_pass(Gpu& gpu, const ImageMean& mean) {
  const MomentPass moments(gpu, mean.x, 0, 0);
  return {moments.workspace_bytes(),
          [moments](Addresses addresses, void* workspace, Stream stream) {
            moments.run(addresses[0], const_cast<void*>(addresses[1]), workspace, stream);
          }};
}

}  // namespace faltung::cuda
