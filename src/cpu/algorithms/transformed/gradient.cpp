// Backward-filter by a transform. A tile of dy slides over a tile of x as a filter would, and the
// products are summed over all tiles before one transform back.
#include "cpu/algorithms/transformed/fallback.hpp"
#include "cpu/algorithms/transformed/gradient_guard.hpp"
#include "cpu/tiling/costs.hpp"
#include "cpu/tiling/gradient_plan.hpp"

namespace faltung::cpu {
namespace {

// Rounding errors grow with the length of a sum.
constexpr Index most_slice_tiles = 1 << 12;
constexpr Index most_batch_tiles = 64;
// Of a plain sum's time. A block that needs more to mend its sums leaves the call to that.
constexpr double repair_share = 0.4;
// A transform that takes this much of that time has little left before a failed call takes twice
// it.
constexpr double slim_gain = 0.6;
constexpr double slim_repair_share = 0.08;

// Blocks have tiles on the x axis.
struct TransformedGradient : Tiler {
  explicit TransformedGradient(const TransformRecipe& recipe)
      : Tiler(recipe), depth_taps(correlation.shapes.filter.size[z_axis]) {
    Coordinates size = tools.in_vectors(correlation.shapes.filter.size, outer_axis);
    size[z_axis] = size[y_axis] = 1;
    size[x_axis] = tile_count();
    BlockingLimits limits{.bytes = tools.spectrum_bytes(), .threads = threads};
    limits.grain = {tools.strip_for(size[outer_axis]), 1, 1, 1, tools.bundle(),
                    tools.channels_per_vector()};
    limits.most = {0, 0, 0, most_slice_tiles, tools.bundle(), 0};
    blocks =
        choose_blocking(size, limits, [&](const Coordinates& block) { return appraise(block); });
  }

  double bytes_of(double elements_per_point) const {
    return elements_per_point * double(transform.points) * double(tools.real_bytes);
  }
  double elements_of(Index rows, Index channels) const {
    return Spectrum::most_elements(double(rows), double(row_elements(channels)));
  }

  // The tiles that are transformed at once.
  Index batch_for(const Coordinates& block) const {
    const double per_tile =
        bytes_of(elements_of(1, block[channel_axis]) + elements_of(1, block[outer_axis]));
    const auto fitting = static_cast<Index>(tools.spectrum_bytes() / per_tile);
    const Index most =
        std::clamp<Index>(std::min(fitting, 4 * block[channel_axis]), 1, most_batch_tiles);
    return ceil_div(block[x_axis], ceil_div(block[x_axis], most));
  }

  Appraisal appraise(const Coordinates& block) const {
    const Index tiles = batch_for(block);
    const Index inputs = block[channel_axis];
    const Index results = block[outer_axis];
    const double columns = double(row_elements(results)) / double(tools.vector());
    const double sum_bytes = bytes_of(elements_of(inputs, results));
    const double per_tap =
        cycles_for_image(tiles, inputs) + cycles_to_stream(sum_bytes) +
        double(transform.points) * cycles_to_multiply(double(inputs), columns, double(tiles));
    const double per_batch = cycles_for_result(tiles, results) + double(depth_taps) * per_tap;
    Coordinates filter = correlation.shapes.filter.size;
    for (const Axis axis : {outer_axis, group_axis, channel_axis}) filter[axis] = block[axis];
    // Slices leave their sums in shared memory, to be read again and added.
    const double passes_over_sums = block[x_axis] < tile_count() ? 6 : 2;
    return {double(block[x_axis]) / double(tiles) * per_batch +
                double(depth_taps) * double(inputs) * columns * transform.cycles +
                passes_over_sums * cycles_to_move(correlation.shapes.filter, filter),
            double(depth_taps) * sum_bytes};
  }

  Index depth_taps;
  Blocking blocks{};
};

class TransformedGradientPlan final : public GradientPlan {
 public:
  explicit TransformedGradientPlan(const TransformedGradient& sizes)
      : GradientPlan(sizes.correlation, sizes.tools, sizes.blocks, sizes.tile_count(),
                     sizes.threads),
        sizes_(sizes),
        batch_(sizes.batch_for(sizes.blocks.block)),
        guard_(sizes_, sizes.blocks.block, batch_, ceil_div(sizes.blocks.block[x_axis], batch_),
               team.own),
        plain_(sizes_.problem, sizes_.tools.cache_bytes) {
    const Index inputs = sizes.blocks.block[channel_axis];
    const Index results = sizes.blocks.block[outer_axis];
    const auto reserve = [&](double elements_per_point) {
      return team.own.reserve(elements_per_point * double(sizes.transform.points),
                              tools.real_bytes);
    };
    sizes_.reserve(team.own, batch_, std::max(inputs, results));
    image_ = reserve(sizes.elements_of(batch_, inputs));
    result_ = reserve(sizes.elements_of(batch_, results));
    products_ = reserve(double(sizes.depth_taps) * sizes.elements_of(inputs, results));
    row_table_ = team.own.reserve_table(double(inputs));
    column_table_ = team.own.reserve_table(double(results));
    step_table_ = team.own.reserve_table(double(batch_));
    energies_ = team.shared.reserve(
        double(slices()) * double(block_count()) * double(guard_.energy_count()), sizeof(double));
  }

  std::size_t workspace_bytes() const override {
    return std::max(team.workspace_bytes(), plain_.plan->workspace_bytes());
  }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    const Parties parties = correlation.bind(tensors);
    if (may_hold_only_integers(parties.image, parties.result, correlation.dtype) ||
        !run_tasks(tensors, workspace)) {
      plain_.plan->run(tensors, workspace, stream);
    }
  }

 private:
  double* energies_of(const Task& task, Index slice) const {
    return energies_.in(task.workspace).as<double>() +
           (task.number * slices() + slice) * guard_.energy_count();
  }

  bool review(const Task& task) const override {
    double* const energies = energies_of(task, 0);
    const Index count = guard_.energy_count();
    for (Index at = count; at < slices() * count; ++at) energies[at % count] += energies[at];
    const double plain_cycles = plain_.cycles / double(team.threads);
    const double share = sizes_.blocks.cycles(team.threads) < slim_gain * plain_cycles
                             ? repair_share
                             : slim_repair_share;
    const double most_cycles =
        share * plain_.cycles / double(std::max<Index>(block_count(), team.threads));
    // With a beta, a plain sum could not find the old values of the other blocks any more.
    return guard_.mend(task.parties, task.block, task.sums, energies, most_cycles,
                       correlation.epilogue.beta != 0, task.scratch);
  }

  void sum(const Task& task, Slice slice) const override {
    const Parties& parties = task.parties;
    const Window& block = task.block;
    const Volume& sums = task.sums;
    void* const scratch = task.scratch;
    double* const energies = energies_of(task, slice.number);
    std::fill_n(energies, guard_.energy_count(), 0);
    const Index inputs = block.count[channel_axis];
    const Index results = block.count[outer_axis];
    const Index bundle = block.first[group_axis] / tools.bundle();
    const Index points = sizes_.transform.points;
    const auto products_of = [&](Index depth_tap) {
      Spectrum products(products_.in(scratch), inputs, sizes_.row_elements(results));
      products.data = products.data + depth_tap * points * products.point_stride;
      return products;
    };
    for (Index first = slice.begin; first < slice.end; first += batch_) {
      const Index tiles = std::min(batch_, slice.end - first);
      const Spectrum image(image_.in(scratch), tiles, sizes_.row_elements(inputs));
      const Spectrum result(result_.in(scratch), tiles, sizes_.row_elements(results));
      const auto measure_result = [&](const Volume& tile, Index /*row*/) {
        guard_.measure_result(tile, energies, scratch);
      };
      sizes_.transform_result(parties.result,
                              {first, tiles, bundle, block.first[outer_axis], results}, result,
                              std::cref(measure_result), scratch);
      for (Index tap = 0; tap < sizes_.depth_taps; ++tap) {
        const auto measure_image = [&](const Volume& tile, Index /*row*/) {
          guard_.measure_image(tile, tap, energies, scratch);
        };
        sizes_.transform_image(parties.image,
                               {first, tiles, bundle, block.first[channel_axis], inputs}, tap,
                               image, std::cref(measure_image), scratch);
        const Spectrum products = products_of(tap);
        tools.multiply({image.data,
                        result.data,
                        products.data,
                        list_offsets(row_table_.in(scratch).as<Offsets>(),
                                     {{inputs, tools.bundle(), products.row_stride}}),
                        list_offsets(column_table_.in(scratch).as<Offsets>(),
                                     {{results / tools.channels_per_vector(), tools.vector(),
                                       tools.vector()}}),
                        list_offsets(step_table_.in(scratch).as<Offsets>(),
                                     {{tiles, image.row_stride, result.row_stride}}),
                        first > slice.begin,
                        {points, image.point_stride, result.point_stride, products.point_stride}});
      }
    }
    for (Index tap = 0; tap < sizes_.depth_taps; ++tap) {
      const Volume plane{sums.data + tap * sums.stride[z_axis], sums.size, sums.stride};
      sizes_.transform_taps(sizes_.transform.kernels.inverse, plane, products_of(tap), scratch);
    }
  }

  TransformedGradient sizes_;
  Index batch_;
  GradientGuard guard_;
  Fallback plain_;
  // For each block and slice.
  Ledger::Entry energies_;
  Ledger::Entry image_;
  Ledger::Entry result_;
  Ledger::Entry products_;
  Ledger::Entry row_table_;
  Ledger::Entry column_table_;
  Ledger::Entry step_table_;
};

}  // namespace

PlanEstimate estimate_transformed_gradient(const TransformRecipe& recipe) {
  const TransformedGradient sizes(recipe);
  return {sizes.blocks.cycles(recipe.threads), sizes.blocks.task.bytes,
          [sizes] { return std::make_shared<TransformedGradientPlan>(sizes); }};
}

}  // namespace faltung::cpu
