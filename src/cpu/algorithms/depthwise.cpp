// Forward and backward-data with one channel in each group. A tile holds a plane for each bundle of
// groups, with a vector for a pixel.
#include <cmath>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/kernels/slide.hpp"
#include "cpu/tiling/blocking.hpp"
#include "cpu/tiling/costs.hpp"
#include "cpu/tiling/halo.hpp"
#include "cpu/tiling/plan_estimate.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {
namespace {

// Rounding errors grow with the length of a sum.
constexpr double most_summed_taps = 1 << 14;

constexpr Arrangement bundled_planes{{group_axis, outer_axis, z_axis, y_axis, x_axis, channel_axis},
                                     0};

// Some groups of a tensor, with bundles on the group axis and their lanes on the channel axis.
Volume bundled(Volume volume, Index first_group, Index bundles, Index lanes) {
  const Index stride = volume.stride[group_axis];
  volume.data = volume.data + first_group * stride;
  volume.size[channel_axis] = std::min(lanes, volume.size[group_axis] - first_group);
  volume.size[group_axis] = bundles;
  volume.stride[channel_axis] = stride;
  volume.stride[group_axis] = bundles > 1 ? lanes * stride : 0;
  return volume;
}

// The length of run that needs the fewest loads for a strip.
Index run_taps_for(Index taps) {
  const auto loads = [&](Index run) { return taps / run * (2 * run + 7) + taps % run * 9; };
  return std::ranges::min({Index{3}, Index{5}, Index{7}}, {}, loads);
}

// Blocks count the results of one phase.
class DepthwisePlan final : public Executable {
 public:
  DepthwisePlan(const Problem& problem, const Toolkit& tools)
      : correlation_(problem),
        tools_(tools),
        halo_(correlation_, Lanes::groups),
        team_{threads_for(problem)} {
    Coordinates size = tools.in_vectors(correlation_.shapes.result.size, channel_axis);
    for (const Axis axis : spatial_axes)
      size[axis] = ceil_div(size[axis], correlation_.along(axis).period);
    BlockingLimits limits{.bytes = tools.tile_bytes(), .threads = team_.threads};
    limits.grain[x_axis] = slide_strip;
    limits.grain[group_axis] = line_bytes / tools.real_bytes;
    blocks_ =
        choose_blocking(size, limits, [&](const Coordinates& block) { return appraise(block); });
  }

  PlanEstimate estimate() const {
    return {blocks_.cycles(team_.threads), blocks_.task.bytes, [sized = *this] {
              auto plan = std::make_shared<DepthwisePlan>(sized);
              plan->reserve();
              return plan;
            }};
  }

  std::size_t workspace_bytes() const override { return team_.workspace_bytes(); }

  void run(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    const Parties parties = correlation_.bind(tensors);
    team_.for_each_task(blocks_.tasks(), workspace, [&](Index number, void* scratch) {
      const Window block = blocks_.window(number);
      // A last bundle that is not full goes apart, since only then can its lanes be clipped.
      const Index first = block.first[group_axis];
      const Index groups =
          std::min(block.count[group_axis], parties.result.size[group_axis] - first);
      const Index whole = groups / tools_.bundle();
      const Index rest = first + whole * tools_.bundle();
      if (whole > 0) convolve(parties, block, first, whole, scratch);
      if (rest < first + groups) convolve(parties, block, rest, 1, scratch);
    });
  }

 private:
  // Of the image, the filter and the result, for some bundles.
  std::array<Window, 3> windows(Window block, Index bundles) const {
    Window taps{.count = correlation_.shapes.filter.size};
    block.first[group_axis] = 0;
    block.count[x_axis] = std::max(block.count[x_axis], slide_strip);
    for (Window* window : {&block, &taps}) {
      window->count[group_axis] = bundles;
      window->count[channel_axis] = tools_.bundle();
    }
    // Backward-data meets the taps in reverse, and a run needs them in order.
    if (correlation_.along(x_axis).filter_step == -1) {
      taps.first[x_axis] = taps.count[x_axis] - 1;
      taps.step[x_axis] = -1;
    }
    Window results = correlation_.all_phases(block);
    results.count[x_axis] = block.count[x_axis] * correlation_.along(x_axis).period;
    return {halo_.window(block), taps, results};
  }

  std::array<double, 3> tile_sizes(const Coordinates& block) const {
    const auto [image, taps, results] =
        windows({.count = block}, block[group_axis] / tools_.bundle());
    return {tile_elements(image.count, bundled_planes), tile_elements(taps.count, bundled_planes),
            tile_elements(results.count, bundled_planes)};
  }

  double products_in(Coordinates block) const {
    block[x_axis] = round_up(block[x_axis], slide_strip);
    return pixels_in(block) * pixels_in(correlation_.shapes.filter.size) *
           double(block[group_axis]) / double(tools_.bundle());
  }

  Appraisal appraise(const Coordinates& block) const {
    const Parties& shapes = correlation_.shapes;
    const auto [image, taps, sums] = tile_sizes(block);
    const auto calls =
        double(correlation_.phase_count() * block[group_axis]) / double(tools_.bundle());
    return {1000 + 50 * calls + 0.55 * products_in(block) + (taps + sums) / 4 +
                cycles_to_move(shapes.image, halo_.window({.count = block}).count) +
                cycles_to_move(shapes.result, correlation_.all_phases({.count = block}).count),
            (image + taps + sums) * double(tools_.real_bytes)};
  }

  void reserve() {
    Ledger& own = team_.own;
    const auto [image, taps, sums] = tile_sizes(blocks_.block);
    image_ = own.reserve(image, tools_.real_bytes);
    filter_ = own.reserve(taps, tools_.real_bytes);
    sums_ = own.reserve(sums, tools_.real_bytes);
    finishing_room_ = own.reserve(2 * sums, tools_.real_bytes);
    strip_table_ = own.reserve_table(pixels_in(blocks_.block));
    run_table_ = own.reserve_table(pixels_in(correlation_.shapes.filter.size));
    tap_table_ = own.reserve_table(pixels_in(correlation_.shapes.filter.size));
  }

  void convolve(const Parties& parties, const Window& block, Index first_group, Index bundles,
                void* scratch) const {
    const auto part_of = [&](const Volume& tensor) {
      return bundled(tensor, first_group, bundles, tools_.bundle());
    };
    Destination destination{part_of(parties.result), std::nullopt, correlation_.epilogue};
    if (parties.bias) destination.bias = part_of(*parties.bias);
    const auto [source, taps, results] = windows(block, bundles);
    const TilePacker& packer = tools_.packer;
    const Parties tiles{
        packer.load(part_of(parties.image), source, bundled_planes, image_.in(scratch)),
        packer.load(part_of(parties.filter), taps, bundled_planes, filter_.in(scratch)),
        packer.place_for_sums(destination, results, bundled_planes, sums_.in(scratch)),
        std::nullopt};
    for (Index number = 0; number < correlation_.phase_count(); ++number) {
      Slide job = slide_of(tiles, block, correlation_.phase_numbers(number), scratch);
      for (Index bundle = 0; bundle < bundles; ++bundle) {
        slide_(job);
        job.image = job.image + tiles.image.stride[group_axis];
        job.filter = job.filter + tiles.filter.stride[group_axis];
        job.sums = job.sums + tiles.result.stride[group_axis];
      }
    }
    packer.deliver(tiles.result, bundled_planes, destination, results, finishing_room_.in(scratch));
  }

  // One phase of the first bundle.
  Slide slide_of(const Parties& tiles, const Window& block, const Coordinates& phases,
                 void* scratch) const {
    const auto& [image, filter, sums, bias] = tiles;
    Slide job{image.data, filter.data, sums.data, {}, {}, {}, 0, halo_.per_result(x_axis), 0};
    std::array<Loop, pixel_axes.size()> results{
        {{block.count[outer_axis], image.stride[outer_axis], sums.stride[outer_axis]}}};
    std::array<Loop, pixel_axes.size()> taps;
    for (const Axis axis : spatial_axes) {
      const CorrelationAxis& along = correlation_.along(axis);
      const Phase& phase = along.phases[phases[axis]];
      const bool is_turned = axis == x_axis && along.filter_step == -1;
      job.image = job.image + halo_.start_of(axis, phase) * image.stride[axis];
      job.filter =
          job.filter + (is_turned ? filter.size[axis] - 1 - phase.first_tap : phase.first_tap) *
                           filter.stride[axis];
      job.sums = job.sums + phases[axis] * sums.stride[axis];
      results[axis] = {block.count[axis], halo_.per_result(axis) * image.stride[axis],
                       along.period * sums.stride[axis]};
      taps[axis] = {phase.taps, halo_.per_tap(axis) * image.stride[axis],
                    (is_turned ? 1 : along.filter_step) * filter.stride[axis]};
    }
    job.sum_stride = results[x_axis].to;
    job.strips = list_strips(results, strip_table_.in(scratch).as<Offsets>());

    const Loop along = taps[x_axis];
    job.run_taps = run_taps_for(along.count);
    const bool has_runs = along.from == tools_.bundle() && along.to == tools_.bundle();
    const Index in_runs = has_runs ? along.count - along.count % job.run_taps : 0;
    job.runs = list_offsets(
        run_table_.in(scratch).as<Offsets>(),
        {taps[z_axis],
         taps[y_axis],
         {in_runs / job.run_taps, job.run_taps * along.from, job.run_taps * along.to}});
    job.single_taps =
        list_offsets(tap_table_.in(scratch).as<Offsets>(),
                     {taps[z_axis], taps[y_axis], {along.count - in_runs, along.from, along.to}},
                     {in_runs * along.from, in_runs * along.to});
    return job;
  }

  // The last strip of a row overlaps the one before.
  static std::span<const Offsets> list_strips(const std::array<Loop, pixel_axes.size()>& results,
                                              Offsets* table) {
    const Loop along = results[x_axis];
    const Index count = ceil_div(along.count, slide_strip);
    const auto strips =
        list_offsets(table, {results[outer_axis],
                             results[z_axis],
                             results[y_axis],
                             {count, slide_strip * along.from, slide_strip * along.to}});
    const Index excess = count == 1 ? 0 : count * slide_strip - along.count;
    for (Index last = count - 1; excess > 0 && last < std::ssize(strips); last += count) {
      table[last] = {table[last].from - excess * along.from, table[last].to - excess * along.to};
    }
    return strips;
  }

  Correlation correlation_;
  Toolkit tools_;
  Halo halo_;
  Team team_;
  SlideKernel slide_ = slide_kernel(correlation_.dtype);
  Blocking blocks_{};
  Ledger::Entry image_;
  Ledger::Entry filter_;
  Ledger::Entry sums_;
  Ledger::Entry finishing_room_;
  Ledger::Entry strip_table_;
  Ledger::Entry run_table_;
  Ledger::Entry tap_table_;
};

class Depthwise final : public EstimatedAlgorithm {
 public:
  using EstimatedAlgorithm::EstimatedAlgorithm;

  std::string_view name() const override { return "depthwise"; }
  std::string version() const override { return version_with({"cpu/algorithms/depthwise"}); }

 private:
  Offer list_configs(const Problem& problem) const override {
    if (problem.pass() == Pass::backward_filter) return refuse("it has no backward-filter pass");
    const Index groups = problem.options().groups;
    if (problem.x().shape[1] != groups || problem.y().shape[1] != groups) {
      return refuse("a group has more than one channel");
    }
    if (Halo(Correlation(problem), Lanes::groups).per_result(x_axis) > 2) {
      return refuse("the stride along the last axis is above 2");
    }
    if (const double taps = count_terms(problem); taps > most_summed_taps) {
      return refuse(fmt::format("a result sums {:.0f} taps, more than {}", taps, most_summed_taps));
    }
    return {{{"", {1}}, {"large", {large_tile_factor}}}};
  }

  PlanEstimate estimate(const Problem& problem, const Config& config) const override {
    const double room = cache_bytes() * double(config.parameters.at(0));
    return DepthwisePlan(problem, {problem.dtype(), Lanes::groups, room}).estimate();
  }
};

}  // namespace

std::unique_ptr<const Algorithm> make_depthwise(double cache_bytes) {
  return std::make_unique<Depthwise>(cache_bytes);
}

}  // namespace faltung::cpu
