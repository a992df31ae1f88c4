// The bias gradient in one sweep over dy. Each task sums a slice of the pixels, and the slices are
// then added in a fixed order.
#include "algorithm/direct_sums.hpp"
#include "cpu/algorithms/algorithms.hpp"
#include "cpu/kernels/activation.hpp"
#include "cpu/tiling/costs.hpp"
#include "cpu/tiling/tasks.hpp"
#include "problem/element.hpp"

namespace faltung::cpu {
namespace {

// The batch and the spatial axes from the fastest on, merged where they follow each other in
// memory.
std::array<Loop, 4> pixel_loops(const TensorDesc& dy) {
  std::array<Loop, 4> loops;
  std::size_t last = 0;
  for (int axis = dy.shape.size() - 1; axis >= 0; --axis) {
    if (axis == 1 || dy.shape[axis] == 1) continue;
    if (loops[last].count > 1 && dy.strides[axis] != loops[last].from * loops[last].count) ++last;
    if (loops[last].count == 1) loops[last].from = dy.strides[axis];
    loops[last].count *= dy.shape[axis];
  }
  return loops;
}

template <class Element, class Out>
class ChannelSumsPlan final : public Executable {
 public:
  explicit ChannelSumsPlan(const Problem& problem)
      : team_{threads_for(problem)},
        loops_(pixel_loops(problem.y())),
        channels_(problem.y().shape[1]),
        channel_stride_(channels_ > 1 ? problem.y().strides[1] : 0),
        out_stride_(problem.output().strides[0]),
        pixels_(problem.y().element_count() / channels_),
        slice_(ceil_div<Index>(pixels_, team_.threads)),
        pitch_(round_up<Index>(channels_, line_bytes / sizeof(double))),
        epilogue_(epilogue_of(problem)) {
    team_.shared.reserve(double(pitch_) * team_.threads, sizeof(double));
  }

  std::size_t workspace_bytes() const override { return team_.workspace_bytes(); }

  void run(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    auto* const sums = static_cast<double*>(workspace);
    const Index slices = ceil_div(pixels_, slice_);
    team_.for_each_task(slices, workspace, [&](Index number, void* /*scratch*/) {
      sum_slice(static_cast<const Element*>(tensors.dy), number, sums + number * pitch_);
    });
    for (Index channel = 0; channel < channels_; ++channel) {
      double sum = 0;
      for (Index number = 0; number < slices; ++number) sum += sums[number * pitch_ + channel];
      Out& out = static_cast<Out*>(tensors.out)[channel * out_stride_];
      out =
          narrow_to<Out>(epilogue_.alpha * sum + (epilogue_.beta == 0 ? 0 : epilogue_.beta * out));
    }
  }

 private:
  void sum_slice(const Element* dy, Index number, double* sums) const {
    std::fill_n(sums, channels_, 0);
    const Index end = std::min(pixels_, (number + 1) * slice_);
    for (Index pixel = number * slice_; pixel < end;) {
      const Element* start = dy;
      for (Index rest = pixel; const Loop& loop : loops_) {
        start += rest % loop.count * loop.from;
        rest /= loop.count;
      }
      const Index count = std::min(end - pixel, loops_[0].count - pixel % loops_[0].count);
      add_run(start, count, sums);
      pixel += count;
    }
  }

  void add_run(const Element* start, Index count, double* sums) const {
    const Index step = loops_[0].from;
    if (channel_stride_ == 1) {
      // A few pixels are added in the compute type first, which saves most of the conversions.
      constexpr Index together = 8;
      Index pixel = 0;
      for (; pixel + together <= count; pixel += together) {
#pragma omp simd
        for (Index channel = 0; channel < channels_; ++channel) {
          ComputeType<Element> sum = 0;
#pragma GCC unroll 8
          for (Index next = 0; next < together; ++next)
            sum += start[(pixel + next) * step + channel];
          sums[channel] += sum;
        }
      }
      for (; pixel < count; ++pixel) {
#pragma omp simd
        for (Index channel = 0; channel < channels_; ++channel)
          sums[channel] += start[pixel * step + channel];
      }
      return;
    }
    for (Index channel = 0; channel < channels_; ++channel) {
      const Element* const plane = start + channel * channel_stride_;
      // Independent sums, since one alone would wait for each addition.
      std::array<double, 8> parts{};
      Index pixel = 0;
      for (; pixel + std::ssize(parts) <= count; pixel += std::ssize(parts)) {
        for (Index part = 0; part < std::ssize(parts); ++part)
          parts[part] += plane[(pixel + part) * step];
      }
      for (; pixel < count; ++pixel) parts[0] += plane[pixel * step];
      for (const double part : parts) sums[channel] += part;
    }
  }

  Team team_;
  std::array<Loop, 4> loops_;
  Index channels_;
  Index channel_stride_;
  Index out_stride_;
  Index pixels_;
  Index slice_;
  Index pitch_;
  Epilogue epilogue_;
};

class ChannelSums final : public Algorithm {
 public:
  std::string_view name() const override { return "channel_sums"; }
  std::string version() const override { return version_with({"cpu/algorithms/channel_sums"}); }
  BlockParts fusions() const override { return {.mixed_types = true}; }

  Offer make_offer(const Problem& problem) const override {
    if (problem.pass() != Pass::backward_bias) return refuse("it has only the bias gradient");
    if (is_empty(problem)) return refuse("the problem is empty");
    return {{estimated({}, double(problem.y().element_count()) / threads_for(problem))}};
  }

  ExecutablePtr plan(const Problem& problem, const Config& /*config*/,
                     const std::vector<ExecutablePtr>& /*parts*/) const override {
    return visit_elements(problem.dtype(), problem.output().dtype,
                          [&]<class Element, class Out>(Element, Out) -> ExecutablePtr {
                            return std::make_shared<ChannelSumsPlan<Element, Out>>(problem);
                          });
  }
};

}  // namespace

std::unique_ptr<const Algorithm> make_channel_sums() { return std::make_unique<ChannelSums>(); }

}  // namespace faltung::cpu
