#include <algorithm>
#include <cmath>

#include "cuda/tiling/plans.hpp"
#include "problem/checked.hpp"
#include "runtime/backend.hpp"

namespace faltung::cuda {
namespace {

constexpr int packing_threads = 128;

// Further ahead, the L2 cache would drop what it has fetched before a block comes for it.
constexpr double waves_ahead = 0.6;
constexpr double most_of_l2_ahead = 0.0715;

Lookahead lookahead_of(const ImageLayout& in, const CostEstimate& estimate,
                       const GpuLimits& limits) {
  constexpr Index unit = 16;
  const double most_bytes_ahead = most_of_l2_ahead * limits.l2_bytes;
  const double bytes = double(in.dense_bytes) / estimate.blocks;
  if (in.alignment < unit || bytes < unit || bytes > most_bytes_ahead) return {0, 1, 0};
  const double wave = bytes * resident_blocks(estimate.block, limits) * limits.multiprocessors;
  const auto in_units = [](double count) { return std::llround(count / unit) * unit; };
  return {static_cast<unsigned>(in_units(bytes)),
          in_units(std::min(waves_ahead * wave, most_bytes_ahead)), in.dense_bytes};
}

class SweepPlan final : public GatedPlan {
 public:
  SweepPlan(Gpu& gpu, const Correlation& c, const Tiling& tiling, const Launch& launch,
            const std::optional<Packing>& packing)
      : is_forward_(c.pass == Pass::forward),
        dtype_(c.dtype),
        arguments_{c.in.image,
                   c.out.image,
                   c.filter,
                   tiling,
                   c.groups,
                   nullptr,
                   c.bias_stride,
                   c.epilogue,
                   lookahead_of(c.in, launch.estimate, gpu.limits()),
                   nullptr,
                   0,
                   c.block.prologue,
                   c.block.arguments,
                   launch.walk},
        blocks_(static_cast<Index>(launch.estimate.blocks)) {
    const Block& block = launch.estimate.block;
    KernelSpec spec{launch.header,
                    launch.function,
                    "SweepArguments",
                    block.threads,
                    resident_blocks(block, gpu.limits()),
                    block.shared_bytes,
                    packing.has_value(),
                    !packing};
    convolve_ = gpu.load(spec);
    if (c.epilogue_kind().has_moments != 0)
      totals_.emplace(totals_of_sweep(gpu, c, launch.moment_images, launch.moment_slots));
    if (!packing) return;
    spec.starts_early = true;
    convolve_early_ = gpu.load(spec);
    pack_ = gpu.load({packing->header.empty() ? launch.header : packing->header, packing->function,
                      "SweepArguments", packing_threads, 1, packing->shared_bytes});
    packing_blocks_ = ceil_div<Index>(packing->words, packing_threads);
    packed_bytes_ = checked_mul(packing->words, packing->word_bytes);
  }

  std::size_t workspace_bytes() const override {
    return totals_ ? moments_offset() + totals_->moment_bytes() : packed_bytes_;
  }
  std::size_t prepared_bytes() const override { return packed_bytes_; }
  bool reads_residual() const override { return true; }

  void prepare(const void* w, void* prepared, void* /*workspace*/, Stream stream) const override {
    SweepArguments arguments = arguments_;
    arguments.filter.data = w;
    arguments.out.data = prepared;
    pack_(packing_blocks_, &arguments, stream);
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const override {
    sweep(convolve_, tensors, tensors.w, workspace, stream);
  }

  void run_gated(Gate gate, const Tensors& tensors, void* workspace, Stream stream) const override {
    sweep(convolve_, tensors, tensors.w, workspace, stream, gate);
  }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    if (packed_bytes_ == 0) {
      sweep(convolve_, tensors, tensors.w, workspace, stream);
    } else {
      prepare(tensors.w, workspace, workspace, stream);
      sweep(convolve_early_, tensors, workspace, workspace, stream);
    }
  }

 private:
  std::size_t moments_offset() const {
    return round_up(packed_bytes_, Backend::allocation_alignment);
  }

  void sweep(const Kernel& kernel, const Tensors& tensors, const void* filter, void* workspace,
             Stream stream, Gate gate = nullptr) const {
    SweepArguments arguments = arguments_;
    arguments.gate = gate;
    arguments.in.data = is_forward_ ? tensors.x : tensors.dy;
    arguments.filter.data = filter;
    arguments.bias = tensors.bias;
    arguments.out.data = tensors.out;
    arguments.old_offset = old_offset_of(tensors, dtype_);
    set_addresses(arguments.prologue, tensors);
    BlockArguments& block = arguments.block;
    block.scale.data = tensors.scale;
    block.addend = tensors.addend;
    block.norm.scale.data = tensors.norm_scale;
    block.norm.shift.data = tensors.norm_shift;
    set_addresses(block.saved, tensors, dtype_);
    if (totals_)
      block.moments = totals_->array_at(static_cast<char*>(workspace) + moments_offset());
    kernel(blocks_, &arguments, stream);
    if (totals_) totals_->write(block.moments, tensors, stream);
  }

  bool is_forward_;
  DType dtype_;
  SweepArguments arguments_;
  Index blocks_;
  Kernel convolve_;
  Kernel convolve_early_;
  Index packing_blocks_ = 0;
  std::size_t packed_bytes_ = 0;
  Kernel pack_;
  std::optional<MomentTotals> totals_;
};

}  // namespace

Launch with_moments_by_tile(Launch launch, const Tiling& tiling, int warps) {
  Index tiles = 1;
  for (const Divisor& along : tiling.space) tiles *= along.value;
  launch.moment_images = tiling.count / tiling.channels.value / tiles;
  launch.moment_slots = tiles * warps;
  return launch;
}

MomentTotals totals_of_sweep(Gpu& gpu, const Correlation& c, Index images, Index slots) {
  const Image& out = c.out.image;
  const double pixels = double(out.batch) * out.space[0] * out.space[1] * out.space[2];
  const TotalKind kind =
      c.epilogue_kind().has_statistics() ? TotalKind::statistics : TotalKind::sums;
  return {gpu, {images, out.channels, slots, pixels}, c.block.summary_groups, kind};
}

ExecutablePtr plan_sweep(Gpu& gpu, const Correlation& correlation, const Tiling& tiling,
                         const Launch& launch, const std::optional<Packing>& packing) {
  return std::make_shared<SweepPlan>(gpu, correlation, tiling, launch, packing);
}

}  // namespace faltung::cuda
