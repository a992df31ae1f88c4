// Backward-data under a large stride, as in an inverse STFT or a resampler, from a few pixels, or
// into a few channels. Each pixel of dy gives a whole patch, all in one matrix product. The patches
// are then added where they overlap.
#include <fmt/core.h>

#include <cstdlib>
#include <limits>
#include <optional>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/algorithms/lowering.hpp"
#include "cpu/tiling/correlation.hpp"
#include "cpu/tiling/costs.hpp"
#include "cpu/tiling/tasks.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"
#include "runtime/backend.hpp"

namespace faltung::cpu {
namespace {

// A task sums this many results of a row.
constexpr Index overlap_piece = 2048;

// So few would leave the lanes of other algorithms empty.
constexpr Index most_overlap_channels = 15;

// The pixels of dy whose patches reach the positions from `first` to `last`.
Range patches_over(const SpatialAxis& axis, Index first, Index last) {
  const Index reach = (axis.taps - 1) * axis.dilation;
  const Index begin = std::max<Index>(0, ceil_div(first + axis.pad - reach, axis.stride));
  const Index end = std::min(axis.out, floor_div(last + axis.pad, axis.stride) + 1);
  return {begin, end - begin};
}

// With channels last, a row of pixels counts as a longer row of one channel, which is added faster.
Problem with_channels_in_rows(const Problem& problem) {
  TensorDesc x = problem.x();
  TensorDesc w = problem.w();
  Options options = problem.options();
  const int last = x.shape.size() - 1;
  const Index channels = x.shape[1];
  const auto has_rows = [&](const TensorDesc& desc) {
    return desc.strides[1] == 1 && (desc.shape[last] == 1 || desc.strides[last] == channels);
  };
  if (channels == 1 || options.groups > 1 || options.flip || problem.bias() ||
      options.dilation[last - 2] > 1 || !has_rows(x) || !has_rows(w))
    return problem;
  for (TensorDesc* desc : {&x, &w}) {
    desc->shape[last] *= std::exchange(desc->shape[1], 1);
    desc->strides[last] = 1;
  }
  for (Dims* dims : {&options.stride, &options.padding.before, &options.padding.after}) {
    std::int64_t& pixels = (*dims)[last - 2];
    // The limit of any problem.
    if (std::abs(pixels) > std::numeric_limits<std::int32_t>::max() / channels) return problem;
    pixels *= channels;
  }
  return {Pass::backward_data, {x, w, problem.y()}, options};
}

// Its patches lie side by side.
Problem without_overlap(const Problem& problem) {
  Dims shape = problem.x().shape;
  Options options{.stride = Dims(),
                  .groups = problem.options().groups,
                  .flip = problem.options().flip,
                  .math = problem.options().math};
  for (int axis = 2; axis < shape.size(); ++axis) {
    shape[axis] = checked_mul(problem.y().shape[axis], problem.w().shape[axis]);
    options.stride.push_back(problem.w().shape[axis]);
  }
  return {Pass::backward_data,
          {TensorDesc::packed(problem.dtype(), shape), problem.w(), problem.y()},
          options};
}

// Each element of a patch is a channel, in the order of the filter's memory.
Problem with_planes(const Problem& problem) {
  Dims filter = problem.w().shape;
  Dims shape = problem.y().shape;
  filter[1] = problem.w().element_count() / filter[0];
  for (int axis = 2; axis < filter.size(); ++axis) filter[axis] = 1;
  shape[1] = checked_mul(filter[1], problem.options().groups);
  TensorDesc w = TensorDesc::packed(problem.dtype(), filter);
  w.alignment = problem.w().alignment;
  return {Pass::backward_data,
          {TensorDesc::packed(problem.dtype(), shape), w, problem.y()},
          {.groups = problem.options().groups, .math = problem.options().math}};
}

bool suits_planes(const Problem& problem) {
  // They are written and read once more than dy is.
  constexpr double most_planes_per_channel = 1.5;
  constexpr double most_bytes = 16 << 20;
  const Geometry geometry = geometry_of(problem);
  const Index planes = problem.w().element_count() / problem.w().shape[0];
  const double share = double(planes) / double(geometry.out_channels);
  return geometry.in_channels <= most_overlap_channels && planes > geometry.in_channels &&
         !scatters_patches(problem) && share <= most_planes_per_channel &&
         share * double(problem.y().element_count()) * double(size_of(problem.dtype())) <=
             most_bytes &&
         (is_packed(problem.w(), Layout::nchw) || is_packed(problem.w(), Layout::nhwc));
}

template <class Real>
class OverlapAddPlan final : public Executable {
 public:
  OverlapAddPlan(const Problem& problem, const Problem& inner, ExecutablePtr product,
                 bool has_planes)
      : has_planes_(has_planes),
        geometry_(geometry_of(problem)),
        patches_(geometry_of(inner).x),
        epilogue_(epilogue_of(problem)),
        product_(std::move(product)),
        team_{threads_for(problem)},
        offset_(round_up(product_->workspace_bytes(), Backend::allocation_alignment)),
        bytes_(checked_add(Index(offset_), checked_mul(inner.x().element_count(), sizeof(Real)))) {}

  std::size_t workspace_bytes() const override { return bytes_; }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    auto* const patches = reinterpret_cast<Real*>(static_cast<std::byte*>(workspace) + offset_);
    product_->run({.w = tensors.w, .dy = tensors.dy, .out = patches}, workspace, stream);
    const auto& [depth, height, width] = geometry_.axes;
    const Index channels = geometry_.groups * geometry_.in_channels;
    const Index pieces = ceil_div(width.in, overlap_piece);
    team_.for_each_task(
        geometry_.batch * channels * depth.in * height.in * pieces, workspace,
        [&](Index number, void* /*scratch*/) {
          const auto next_digit = [&](Index count) {
            return std::exchange(number, number / count) % count;
          };
          const Index first = next_digit(pieces) * overlap_piece;
          const Index y = next_digit(geometry_.axes[1].in);
          const Index z = next_digit(geometry_.axes[0].in);
          const Index channel = next_digit(channels);
          const Range row{first, std::min(overlap_piece, geometry_.axes[2].in - first)};
          std::array<double, overlap_piece> sums;
          std::fill_n(sums.begin(), row.count, 0);
          add_patches(patches + number * patches_.outer + start_of(channel), z, y, row,
                      sums.data());
          const Strides& to = geometry_.x;
          const Real bias =
              tensors.bias == nullptr
                  ? 0
                  : static_cast<const Real*>(tensors.bias)[channel * geometry_.bias_stride];
          Real* const line = static_cast<Real*>(tensors.out) + number * to.outer +
                             channel * to.channel + z * to.space[0] + y * to.space[1];
          if (epilogue_.beta == 0 && epilogue_.activation == Activation::none) {
            // The compiler vectorizes this loop.
            for (Index at = 0; at < row.count; ++at)
              line[(first + at) * to.space[2]] = Real(epilogue_.alpha * sums[at] + bias);
            return;
          }
          for (Index at = 0; at < row.count; ++at)
            finish(epilogue_, sums[at], bias, line[(first + at) * to.space[2]]);
        });
  }

 private:
  Index start_of(Index channel) const {
    if (!has_planes_) return channel * patches_.channel;
    const auto& [depth, height, width] = geometry_.axes;
    const Index own = channel % geometry_.in_channels;
    const Index before = (channel - own) * depth.taps * height.taps * width.taps;
    return (before + geometry_.w_origin + own * geometry_.w.channel) * patches_.channel;
  }

  // None if the position lies between the patch's taps.
  std::optional<Index> offset_of(int axis, Index patch, Index position) const {
    const SpatialAxis& along = geometry_.axes[axis];
    Index tap = position + along.pad - patch * along.stride;
    if (along.dilation > 1) {
      if (tap % along.dilation != 0) return std::nullopt;
      tap /= along.dilation;
    }
    if (!has_planes_) return (patch * along.taps + tap) * patches_.space[axis];
    return patch * patches_.space[axis] + tap * geometry_.w.space[axis] * patches_.channel;
  }

  void add_patches(const Real* patches, Index z, Index y, Range row, double* sums) const {
    const auto& [depth, height, width] = geometry_.axes;
    const Range planes = patches_over(depth, z, z);
    const Range rows = patches_over(height, y, y);
    const Range columns = patches_over(width, row.first, row.first + row.count - 1);
    for (Index i = planes.first; i < planes.first + planes.count; ++i) {
      const std::optional<Index> plane = offset_of(0, i, z);
      for (Index j = rows.first; plane && j < rows.first + rows.count; ++j) {
        const std::optional<Index> line = offset_of(1, j, y);
        if (!line) continue;
        const Real* const first = patches + (*plane + *line);
        if (has_planes_) {
          add_planes(first, row, sums);
          continue;
        }
        for (Index k = columns.first; k < columns.first + columns.count; ++k)
          add_taps(first + k * width.taps, k * width.stride - width.pad - row.first, row.count,
                   sums);
      }
    }
  }

  // One row of each tap's plane.
  void add_planes(const Real* first, Range row, double* sums) const {
    const SpatialAxis& axis = geometry_.axes[2];
    const Index step = axis.stride;
    for (Index tap = 0; tap < axis.taps; ++tap) {
      const Real* const terms = first + tap * geometry_.w.space[2] * patches_.channel;
      const Index start = tap * axis.dilation - axis.pad - row.first;
      const Index begin = start >= 0 ? 0 : ceil_div(-start, step);
      const Index end = std::min(axis.out, ceil_div(row.count - start, step));
      for (Index at = begin; at < end; ++at) sums[start + at * step] += terms[at];
    }
  }

  // The first tap falls on `start`, and there are `count` sums.
  void add_taps(const Real* taps, Index start, Index count, double* sums) const {
    const SpatialAxis& axis = geometry_.axes[2];
    const Index step = axis.dilation;
    const bool is_inside = start >= 0 && start + (axis.taps - 1) * step < count;
    const Index begin = is_inside ? 0 : std::max<Index>(0, ceil_div(-start, step));
    const Index end = is_inside ? axis.taps : std::min(axis.taps, ceil_div(count - start, step));
    for (Index tap = begin; tap < end; ++tap) sums[start + tap * step] += taps[tap];
  }

  bool has_planes_;
  Geometry geometry_;
  Strides patches_;
  Epilogue epilogue_;
  ExecutablePtr product_;
  Team team_;
  std::size_t offset_;
  std::size_t bytes_;
};

class OverlapAdd final : public Algorithm {
 public:
  explicit OverlapAdd(Index least_stride) : least_stride_(least_stride) {}

  std::string_view name() const override { return "overlap_add"; }
  std::string version() const override {
    return version_with({"cpu/algorithms/overlap_add", "cpu/algorithms/lowering"});
  }

  Offer make_offer(const Problem& problem) const override {
    if (const auto reason = refusal_to_convolve(problem)) return refuse(*reason);
    if (problem.pass() != Pass::backward_data) return refuse("it has only the backward-data pass");
    if (size_of(problem.dtype()) < sizeof(float))
      return refuse("a half type would be rounded twice");
    Offer offer;
    const auto add = [&](const char* name, const Problem& inner, Index run) {
      constexpr double cycles_per_run = 6;
      const double cycles = double(inner.x().element_count()) * (1 + cycles_per_run / double(run)) +
                            2 * double(problem.x().element_count());
      offer.configs.push_back(
          estimated({.name = name, .parts = {inner}}, cycles / threads_for(problem)));
    };
    const std::string reason = refusal_by_size(problem);
    if (reason.empty()) {
      const Problem rows = with_channels_in_rows(problem);
      add("", without_overlap(rows), geometry_of(rows).axes[2].taps);
    }
    if (suits_planes(problem))
      add("planes", with_planes(problem), geometry_of(problem).axes[2].out);
    return offer.configs.empty() ? refuse(reason) : offer;
  }

  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& parts) const override {
    const Problem& inner = config.parts.front();
    const bool has_planes = !config.name.empty();
    const Problem outer = has_planes ? problem : with_channels_in_rows(problem);
    if (problem.dtype() == DType::f64)
      return std::make_shared<OverlapAddPlan<double>>(outer, inner, parts.front(), has_planes);
    return std::make_shared<OverlapAddPlan<float>>(outer, inner, parts.front(), has_planes);
  }

 private:
  std::string refusal_by_size(const Problem& problem) const {
    // The patches take that many times the memory of the result, or else of the filter.
    constexpr double most_overlap = 32;
    constexpr double most_filters = 2;
    constexpr double most_useful_share = 0.5;
    // Or, for a few channels, that many bytes.
    constexpr double most_patch_bytes = 32 << 20;
    constexpr Index least_row_taps = 16;
    // With fewer in each element of a patch, adding the patches outweighs the product.
    constexpr Index least_terms = 8;
    const Geometry geometry = geometry_of(problem);
    double overlap = 1;
    auto pixels = static_cast<double>(geometry.batch);
    bool has_phases = false;
    double useful_share = 1;
    for (const SpatialAxis& axis : geometry.axes) {
      overlap *= double(ceil_div(axis.taps, axis.stride));
      pixels *= double(axis.out);
      has_phases |= axis.taps > 1 && axis.stride > 1;
      useful_share *= std::min(1.0, double(axis.out) * double(axis.stride) / double(axis.in));
    }
    if (scatters_patches(problem)) return "the patches tile the image";
    // Other algorithms would spend their time on sorting the filter's taps by phase, or on padding.
    if ((has_phases || useful_share <= most_useful_share) &&
        pixels <= most_filters * double(geometry.out_channels))
      return "";
    const double patch_bytes = pixels * double(problem.w().element_count()) /
                               double(geometry.out_channels) * double(size_of(problem.dtype()));
    if (geometry.in_channels <= most_overlap_channels && geometry.out_channels >= least_terms &&
        patch_bytes <= most_patch_bytes &&
        (useful_share <= most_useful_share || geometry.axes[2].taps >= least_row_taps))
      return "";
    if (geometry.axes[2].stride < least_stride_)
      return fmt::format("the stride along the last axis is below {}", least_stride_);
    if (overlap == 1) return "the patches do not overlap";
    if (overlap > most_overlap) return fmt::format("more than {} patches overlap", most_overlap);
    return "";
  }

  Index least_stride_;
};

}  // namespace

std::unique_ptr<const Algorithm> make_overlap_add(Index least_stride) {
  return std::make_unique<OverlapAdd>(least_stride);
}

}  // namespace faltung::cpu
