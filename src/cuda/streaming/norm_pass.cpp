// The host side of norm_pass.cuh.
#include <algorithm>

#include "cuda/streaming/pixel_walk.hpp"
#include "cuda/streaming/streaming.hpp"
#include "cuda/tiling/plans.hpp"
#include "problem/streaming.hpp"

namespace faltung::cuda {
namespace {

constexpr int resident_norm_blocks = 2;
// One wave of blocks leaves the fewest moments. Longer chains would lose accuracy in f32.
constexpr StripSizes batch_strips{resident_norm_blocks, 8, 512};
// The images seldom make a whole number of waves, so there are several.
constexpr StripSizes sample_strips{12, 32, 512};

constexpr auto float_slots =
    std::to_array<std::pair<NormPass::Slot, ChannelFloats NormPassArguments::*>>(
        {{NormPass::mean, &NormPassArguments::mean},
         {NormPass::scale, &NormPassArguments::scale},
         {NormPass::shift, &NormPassArguments::shift},
         {NormPass::addend_scale, &NormPassArguments::addend_scale},
         {NormPass::gate, &NormPassArguments::gate},
         {NormPass::offset, &NormPassArguments::offset},
         {NormPass::x_factor, &NormPassArguments::x_factor},
         {NormPass::constant, &NormPassArguments::constant}});

NormPassShape shape_of(const NormPass& pass) {
  using enum NormPass::Slot;
  int run = 16;
  for (std::size_t slot = 0; slot < NormPass::slots; ++slot) {
    const std::optional<TensorDesc>& desc = pass.operands[slot];
    if (desc && slot != sum && slot != product_sum)
      run = std::min(run, desc->shape.size() > 2 ? run_along(*desc, 1) : run_of_floats(*desc));
  }
  const auto has = [&](NormPass::Slot slot) { return pass.operands[slot] ? 1 : 0; };
  return {run,
          int(pass.activation),
          pass.result != NormPass::Result::activation ? 1 : 0,
          pass.result == NormPass::Result::input_gradient ? 1 : 0,
          has(scale),
          has(addend),
          has(addend_scale),
          has(preactivation),
          has(dy) + has(dy2),
          has(gate),
          has(offset),
          has(x_factor),
          has(sum),
          has(y)};
}

}  // namespace

StreamingPass plan_pass(Gpu& gpu, const NormPass& pass) {
  const NormPassShape shape = shape_of(pass);
  const TensorDesc x{
      pass.operands[NormPass::x].value_or(TensorDesc()).dtype, walked_shape_of(pass), {}};
  const StripSizes summing = x.shape[0] > 8 ? sample_strips : batch_strips;
  const WalkLaunch launch =
      walk_over(gpu, x, shape.run, shape.has_sums != 0 ? summing : applying_strips);
  NormPassArguments planned{};
  planned.walk = launch.walk;
  planned.slope = float(pass.slope);
  for (const auto& [slot, member] : float_slots)
    planned.*member = channel_floats_of(pass.operands[slot]);
  for (int i = 0; i < shape.dys; ++i)
    planned.dy_pitches[i] = int(pixel_pitch_of(pass.operands.at(NormPass::dy + i).value_or(x)));
  std::optional<MomentTotals> totals;
  if (const std::optional<TensorDesc>& sums = pass.operands[NormPass::sum]) {
    totals.emplace(gpu, MomentLayout{x.shape[0], x.shape[1], launch.walk.slices.value, 1},
                   statistics_groups(*sums), TotalKind::sums);
  }
  const Kernel kernel =
      gpu.load({"streaming/norm_pass.cuh", instance_of("norm_pass", x.dtype, shape),
                "NormPassArguments", streaming_threads, resident_norm_blocks});
  return {totals ? totals->moment_bytes() : 0,
          [=, blocks = launch.blocks](Addresses addresses, void* workspace, Stream stream) {
            const auto at = addresses_by_slot(pass, addresses);
            NormPassArguments arguments = planned;
            arguments.x = at[NormPass::x];
            arguments.addend = at[NormPass::addend];
            arguments.preactivation = at[NormPass::preactivation];
            arguments.dys[0] = at[NormPass::dy];
            arguments.dys[1] = at[NormPass::dy2];
            for (const auto& [slot, member] : float_slots)
              (arguments.*member).data = static_cast<const float*>(at[slot]);
            arguments.y = at[NormPass::y];
            if (totals) arguments.moments = totals->array_at(workspace);
            kernel(blocks, &arguments, stream);
            if (totals)
              totals->write(arguments.moments, at[NormPass::sum], at[NormPass::product_sum],
                            stream);
          }};
}

}  // namespace faltung::cuda
