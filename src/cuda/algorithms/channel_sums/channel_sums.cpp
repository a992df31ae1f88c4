// The host side of channel_sums.cuh.
#include "cuda/algorithms/channel_sums/shape.hpp"
#include "cuda/tiling/kernel_family.hpp"
#include "cuda/tiling/plans.hpp"
#include "problem/checked.hpp"
#include "problem/operands.hpp"

namespace faltung::cuda {
namespace {

// Joins axes that continue each other, so that runs may cross the ends of rows.
void join_axes(Image& image) {
  for (int axis = 1; axis >= 0; --axis) {
    Index& step = image.strides.space[2];
    if (image.space[2] == 1) step = image.strides.space[axis];
    const Index length = Index{image.space[2]} * image.space[axis];
    if (image.strides.space[axis] != step * (image.space[2] > 1 ? image.space[2] : 1) ||
        length >= most_position) {
      continue;
    }
    image.space[2] = static_cast<int>(length);
    image.space[axis] = 1;
    image.strides.space[axis] = 0;
  }
}

struct SumsParams {
  int loads;
};

class ChannelSums final : public KernelFamilyOf<SumsParams, KernelLayout<SumsShape>> {
 public:
  ChannelSums(const Problem& problem, const ImageLayout& dy, const GpuLimits& limits)
      : problem_(problem), dy_(dy), limits_(limits) {}

  Naming naming() const override { return {"loads={}"}; }
  std::vector<SumsParams> configs() const override { return {{4}, {8}, {16}}; }

 private:
  int lanes() const {
    return dy_.has_contiguous_channels()
               ? count_lanes(dy_.image.channels / dy_.channel_run(), sums_threads)
               : 1;
  }

  std::optional<KernelLayout<SumsShape>> layout_of(const SumsParams& params) const override {
    const int loads = params.loads;
    const Image& image = dy_.image;
    const int is_widened = block_parts(problem_).mixed_types ? 1 : 0;
    const SumsShape shape = dy_.has_contiguous_channels()
                                ? SumsShape{dy_.channel_run(), 1, 0, loads, is_widened}
                                : SumsShape{1, dy_.column_run(), 1, loads, is_widened};
    const int runs = image.space[2] / shape.columns;
    const double count = double(image.batch) * image.space[0] * image.space[1] * runs;
    if (count > 0x1p30 || loads > 16) return std::nullopt;
    const Tiling tiling{divisor_of(ceil_div(image.channels / shape.channels, lanes())),
                        {divisor_of(image.space[0]), divisor_of(image.space[1]), divisor_of(runs)},
                        {},
                        static_cast<unsigned>(count)};
    const double length = shape.channels * shape.columns;
    const double bytes = warp_size * length * dy_.element_bytes;
    const Cost per_run{30 + 2 * length, bytes / 128, 0, bytes, 1.5 / loads};
    return {{shape, tiling,
             split({tiling.channels.value,
                    {sums_threads, 36 + 7 * loads},
                    ceil_div<Index>(tiling.count, Index{sums_threads / lanes()} * loads),
                    loads * per_run,
                    {150},
                    8.0 * image.channels},
                   limits_)}};
  }

  ExecutablePtr plan_layout(Gpu& gpu, const KernelLayout<SumsShape>& layout) const override {
    return plan_gradient(
        gpu, problem_,
        {{},
         dy_.image,
         layout.tiling,
         1,
         divisor_of(lanes()),
         {},
         {layout.estimate.splits, 0, {}, nullptr, 0, {}}},
        {"algorithms/channel_sums/channel_sums.cuh",
         instance_of("channel_sums", problem_.dtype(), layout.shape), layout.estimate});
  }

  const Problem& problem_;
  ImageLayout dy_;
  GpuLimits limits_;
};

FamilyOffer channel_sums_for(const Problem& problem, const GpuLimits& limits) {
  if (problem.pass() != Pass::backward_bias) return "it has only the bias gradient";
  const TensorDesc& dy = problem.y();
  if (dy.element_count() == 0) return "the problem is empty";
  const Geometry g = geometry_of(problem);
  if (std::ranges::max(dy.shape) >= most_position || !has_int_strides(g.y))
    return "the problem is too large for 32-bit positions";
  Image image{nullptr,
              g.y,
              int(g.batch),
              int(dy.shape[1]),
              {int(g.axes[0].out), int(g.axes[1].out), int(g.axes[2].out)}};
  join_axes(image);
  return std::make_unique<ChannelSums>(
      problem, ImageLayout{image, int(size_of(dy.dtype)), dy.alignment}, limits);
}

}  // namespace

std::unique_ptr<const Algorithm> make_channel_sums(Gpu& gpu) {
  return std::make_unique<RankedAlgorithm>(gpu, "channel_sums", channel_sums_for,
                                           BlockParts{.mixed_types = true});
}

}  // namespace faltung::cuda
