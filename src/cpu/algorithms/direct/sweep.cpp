// Forward and backward-data. The filter is packed once. Each task then loads a tile of the image
// with its halo, and every tap reads that tile at an offset of its own.
#include "algorithm/preparing_plan.hpp"
#include "cpu/algorithms/direct/direct.hpp"
#include "cpu/algorithms/direct/row_phases.hpp"
#include "cpu/tiling/blocking.hpp"
#include "cpu/tiling/costs.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {
namespace {

// The sizes of a sweep. Blocks count the results of one phase.
struct Sweep : DirectRecipe {
  explicit Sweep(const DirectRecipe& recipe)
      : DirectRecipe(recipe),
        halo(correlation, tools.lanes),
        row_phases(halo, tools.lanes),
        channels(correlation.shapes.image.size[channel_axis]),
        strip(tools.strip_for(correlation.shapes.result.size[channel_axis])),
        phases(correlation.phase_count()) {
    for (const Axis axis : spatial_axes) taps *= correlation.shapes.filter.size[axis];
    // Planes are read in longer runs when fewer of them share the tile. A wide halo needs room too.
    const double halo_bytes =
        pixels_in(halo.window({.count = usual_tile(correlation.shapes.result.size, 64)}).count) *
        double(tools.real_bytes * tools.bundle());
    const auto fitting = static_cast<Index>(tools.cache_bytes / 2 / halo_bytes);
    const Index wanted = std::clamp<Index>(
        std::min(fitting, halo.is_planar() ? 256 * phases / taps : fitting), 16, 256);
    stage = std::min(channels, round_up<Index>(ceil_div(channels, ceil_div(channels, wanted)), 16));

    Coordinates size = tools.in_vectors(correlation.shapes.result.size, channel_axis);
    BlockingLimits limits{.bytes = tools.tile_bytes(), .threads = threads};
    for (const Axis axis : spatial_axes)
      size[axis] = ceil_div(size[axis], correlation.along(axis).period);
    limits.grain[x_axis] = tools.pixels_per_vector();
    limits.grain[group_axis] = tools.bundle();
    limits.grain[channel_axis] = strip;
    limits.most[group_axis] = most_groups;
    size[x_axis] = round_up(size[x_axis], tools.pixels_per_vector());
    blocks =
        choose_blocking(size, limits, [&](const Coordinates& block) { return appraise(block); });
  }

  Index strips() const { return ceil_div(blocks.size[channel_axis], strip); }
  Index bundles() const { return blocks.size[group_axis] / tools.bundle(); }

  // Those that meet the image, where the stride has one phase. The others would multiply zeros.
  Window taps_for(const Window& block) const {
    Window visible{.count = correlation.shapes.filter.size};
    for (const Axis axis : spatial_axes) {
      if (correlation.along(axis).period > 1 || visible.count[axis] == 1) continue;
      const Range some =
          Halo::visible_taps(correlation, axis, block.first[axis], block.count[axis]);
      visible.first[axis] = some.first;
      visible.count[axis] = some.count;
    }
    return visible;
  }

  // The share of all taps that blocks of that size use.
  double visible_share(const Coordinates& block) const {
    constexpr Index most_parts = 32;
    double share = 1;
    for (const Axis axis : spatial_axes) {
      const Index parts = ceil_div(correlation.shapes.result.size[axis], block[axis]);
      if (correlation.along(axis).period > 1 || parts > most_parts) continue;
      double used = 0;
      for (Index part = 0; part < parts; ++part) {
        used +=
            double(Halo::visible_taps(correlation, axis, part * block[axis], block[axis]).count);
      }
      share *= used / double(parts) / double(correlation.shapes.filter.size[axis]);
    }
    return share;
  }

  Window image_window(Window block, Index first_channel) const {
    block.first[channel_axis] = first_channel;
    block.count[channel_axis] = std::min(stage, channels - first_channel);
    return halo.window(block);
  }

  Window trimmed(Window source, const Window& visible) const {
    for (const Axis axis : spatial_axes) {
      source.first[axis] += visible.first[axis] * correlation.along(axis).tap_step;
      source.count[axis] -=
          (correlation.shapes.filter.size[axis] - visible.count[axis]) * halo.per_tap(axis);
    }
    return source;
  }

  double image_elements(const Coordinates& block) const {
    return row_phases.elements(image_window({.count = block}, 0).count);
  }

  double sum_elements(const Coordinates& block) const {
    const Arrangement arrangement = image_arrangement(tools.lanes);
    if (tools.lanes == Lanes::pixels) return double(phases) * tile_elements(block, arrangement);
    return tile_elements(correlation.all_phases({.count = block}).count, arrangement);
  }

  Appraisal appraise(const Coordinates& block) const {
    const double pixels = pixels_in(block) / double(tools.pixels_per_vector());
    const double results = double(block[channel_axis]) / double(tools.channels_per_vector());
    const double share = visible_share(block);
    const double steps = share * double(stage) * double(taps) / double(phases);
    const double product = tools.lanes == Lanes::pixels
                               ? cycles_to_multiply(results, pixels, steps)
                               : cycles_to_multiply(pixels, results, steps);
    const double repeats = double(block[group_axis]) / double(tools.bundle());
    const double filter_bytes =
        steps * double(block[channel_axis]) * double(block[group_axis]) * double(tools.real_bytes);
    const double per_phase =
        200 + 2 * (pixels + steps) + repeats * (50 + product) + cycles_to_stream(filter_bytes);
    const Parties& shapes = correlation.shapes;
    const Coordinates image = image_window({.count = block}, 0).count;
    const double per_stage = double(phases) * per_phase + row_phases.cycles_to_sort(image) +
                             share * cycles_to_move(shapes.image, image);
    return {double(channels) / double(stage) * per_stage +
                cycles_to_move(shapes.result, correlation.all_phases({.count = block}).count),
            (image_elements(block) + sum_elements(block)) * double(tools.real_bytes) +
                (pixels + steps) * sizeof(Offsets)};
  }

  Halo halo;
  RowPhases row_phases;
  Index channels;
  Index strip;
  Index phases;
  Index taps = 1;
  // The image's channels in one tile.
  Index stage = 0;
  Blocking blocks{};
};

class SweepPlan final : public PreparingPlan, private Sweep {
 public:
  explicit SweepPlan(const Sweep& sweep) : Sweep(sweep), team_{threads} {
    double elements = 0;
    Index most_taps = 0;
    for (Index number = 0; number < phases; ++number) {
      const Coordinates numbers = correlation.phase_numbers(number);
      Part part{numbers, {}, 1, static_cast<Index>(elements)};
      for (const Axis axis : spatial_axes) {
        part.phases[axis] = correlation.along(axis).phases[numbers[axis]];
        part.taps *= part.phases[axis].taps;
      }
      elements += double(strips()) * double(strip_elements(part));
      most_taps = std::max(most_taps, part.taps);
      parts_.push_back(part);
    }
    packed_ = team_.shared.reserve(elements * double(bundles()), tools.real_bytes);
    bundle_elements_ = static_cast<Index>(elements);
    Ledger& own = team_.own;
    image_ = own.reserve(image_elements(blocks.block), tools.real_bytes);
    sums_ = own.reserve(sum_elements(blocks.block), tools.real_bytes);
    finishing_room_ = own.reserve(2 * sum_elements(blocks.block), tools.real_bytes);
    pixel_table_ = own.reserve_table(pixels_in(blocks.block));
    result_table_ = own.reserve_table(double(round_up(blocks.block[channel_axis], strip)));
    step_table_ = own.reserve_table(double(stage) * double(std::max<Index>(most_taps, 1)));
  }

  std::size_t workspace_bytes() const override { return team_.workspace_bytes(); }

  std::size_t prepared_bytes() const override { return team_.shared.bytes(); }

  void prepare(const void* w, void* prepared, void* workspace, Stream /*stream*/) const override {
    const Volume filter = correlation.bind({.w = w}).filter;
    team_.for_each_task(bundles() * strips(), workspace, [&](Index number, void* /*scratch*/) {
      pack(filter, number / strips(), number % strips(), packed_.in(prepared));
    });
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    const Parties parties = correlation.bind(tensors);
    const Pointer packed = packed_.in(const_cast<void*>(tensors.w));
    team_.for_each_task(blocks.tasks(), workspace, [&](Index number, void* scratch) {
      convolve(parties, packed, blocks.window(number), scratch);
    });
  }

 private:
  // One phase of the stride, on all axes.
  struct Part {
    Coordinates numbers;
    std::array<Phase, pixel_axes.size()> phases;
    Index taps;
    // Of its taps, in a bundle's packed filter.
    Index offset;
  };

  Index tap_elements() const { return strip * tools.bundle(); }
  Index strip_elements(const Part& part) const { return channels * part.taps * tap_elements(); }

  Pointer strip_at(Pointer packed, Index bundle, const Part& part, Index number) const {
    return packed + (bundle * bundle_elements_ + part.offset + number * strip_elements(part));
  }

  void pack(const Volume& filter, Index bundle, Index number, Pointer packed) const {
    Window window{.first = {number * strip, 0, 0, 0, bundle * tools.bundle(), 0},
                  .count = {strip, 1, 1, 1, tools.bundle(), channels}};
    for (const Part& part : parts_) {
      if (part.taps == 0) continue;
      for (const Axis axis : spatial_axes) {
        window.first[axis] = part.phases[axis].first_tap;
        window.count[axis] = part.phases[axis].taps;
        window.step[axis] = correlation.along(axis).filter_step;
      }
      tools.packer.load(filter, window, filter_arrangement(tools.lanes),
                        strip_at(packed, bundle, part, number));
    }
  }

  // With lanes along the pixels each phase has a tile of sums. Otherwise they interleave in one.
  Window sums_window(Window block, const Part& part) const {
    if (tools.lanes != Lanes::pixels) return correlation.all_phases(block);
    for (const Axis axis : spatial_axes) {
      block.step[axis] = correlation.along(axis).period;
      block.first[axis] = block.first[axis] * block.step[axis] + part.numbers[axis];
    }
    return block;
  }

  Volume phase_of(Volume sums, const Window& block, const Part& part) const {
    if (tools.lanes == Lanes::pixels) return sums;
    for (const Axis axis : spatial_axes) {
      sums.data = sums.data + part.numbers[axis] * sums.stride[axis];
      if (block.count[axis] > 1) sums.stride[axis] *= correlation.along(axis).period;
    }
    sums.size = block.count;
    return sums;
  }

  Volume load_image(const Volume& tensor, const Window& window, void* scratch) const {
    if (row_phases.count() > 1)
      return row_phases.load(tools.packer, tensor, window, image_.in(scratch));
    // A tensor's strides may crowd its lines into a few sets of the cache, which matters little
    // only if each is used a few times in a row and no more.
    const bool may_stay = halo.is_planar() ? blocks.block[channel_axis] <= 6 : taps == 1;
    const Pointer room = image_.in(scratch);
    return may_stay ? tools.packer.fetch(tensor, window, halo.arrangement(), room)
                    : tools.packer.load(tensor, window, halo.arrangement(), room);
  }

  void convolve(const Parties& parties, Pointer packed, const Window& block, void* scratch) const {
    const Destination destination{parties.result, parties.bias, correlation.epilogue};
    const Arrangement arrangement = image_arrangement(tools.lanes);
    const Window visible = taps_for(block);
    const bool is_split = tools.lanes == Lanes::pixels;
    const auto tile = is_split ? static_cast<Index>(tile_elements(block.count, arrangement)) : 0;
    for (Index first = 0; first < channels; first += stage) {
      const Volume image =
          load_image(parties.image, trimmed(image_window(block, first), visible), scratch);
      const bool is_last = first + stage >= channels;
      for (Index number = 0; number < phases; ++number) {
        const Part& part = parts_[number];
        const Window window = sums_window(block, part);
        const Volume sums = tools.packer.place_for_sums(destination, window, arrangement,
                                                        sums_.in(scratch) + number * tile);
        const Pointer filter = strip_at(packed, block.first[group_axis] / tools.bundle(), part,
                                        block.first[channel_axis] / strip) +
                               first * part.taps * tap_elements();
        multiply(image, filter, phase_of(sums, block, part), part, visible, first > 0, scratch);
        if (is_last && (is_split || number + 1 == phases)) {
          tools.packer.deliver(sums, arrangement, destination, window, finishing_room_.in(scratch));
        }
      }
    }
  }

  void multiply(const Volume& image, Pointer filter, const Volume& sums, const Part& part,
                const Window& visible, bool accumulates, void* scratch) const {
    const bool swaps = tools.lanes == Lanes::pixels;
    const auto over_pixels = [&](Axis axis) {
      const Index together = axis == x_axis ? tools.pixels_per_vector() : 1;
      const Index count = sums.size[axis] / together;
      if (count == 1) return Loop{};
      const Index step = halo.per_result(axis) / (axis == x_axis ? row_phases.count() : 1);
      return Loop{count, together * step * image.stride[axis], together * sums.stride[axis]};
    };
    const auto pixels = list_offsets(
        pixel_table_.in(scratch).as<Offsets>(),
        {over_pixels(outer_axis), over_pixels(z_axis), over_pixels(y_axis), over_pixels(x_axis)});

    const Index together = tools.channels_per_vector();
    const Index count = sums.size[channel_axis];
    const Index stride = sums.stride[channel_axis];
    const auto results =
        list_offsets(result_table_.in(scratch).as<Offsets>(),
                     {{ceil_div(count, strip), strip_elements(part), strip * stride},
                      {strip / together, together * tools.bundle(), together * stride}})
            .first(count / together);

    Pointer start = image.data;
    std::array<Loop, axis_count> over_steps;
    for (Index in_filter = tap_elements();
         const Axis axis : {x_axis, y_axis, z_axis, channel_axis}) {
      Loop& loop = over_steps[axis] = {image.size[axis], image.stride[axis], in_filter};
      if (axis != channel_axis) {
        const Phase& phase = part.phases[axis];
        start = start + halo.start_of(axis, phase) * image.stride[axis];
        filter = filter + visible.first[axis] * in_filter;
        loop.count = std::min(phase.taps, visible.count[axis]);
        loop.from *= loop.count > 1 ? halo.per_tap(axis) : 0;
        if (axis == x_axis && row_phases.count() > 1) loop.from = 0;
        in_filter *= phase.taps;
      }
      if (swaps) std::swap(loop.from, loop.to);
    }
    auto* const table = step_table_.in(scratch).as<Offsets>();
    const auto steps = list_offsets(table, {over_steps[channel_axis], over_steps[z_axis],
                                            over_steps[y_axis], over_steps[x_axis]});
    if (row_phases.count() > 1)
      row_phases.add_taps({table, steps.size()}, &Offsets::to, over_steps[x_axis].count, image);

    Multiplication job{start, filter, sums.data, pixels, results, steps, accumulates};
    job.repeats = {sums.size[group_axis] / tools.bundle(),
                   tools.bundle() * image.stride[group_axis], bundle_elements_,
                   tools.bundle() * sums.stride[group_axis]};

    if (swaps) {
      std::swap(job.left, job.right);
      job.goes_by_rows = true;
      std::swap(job.rows, job.columns);
      std::swap(job.repeats.left, job.repeats.right);
    }
    tools.multiply(job);
  }

  Team team_;
  std::vector<Part> parts_;
  Index bundle_elements_ = 0;
  Ledger::Entry packed_;
  Ledger::Entry image_;
  Ledger::Entry sums_;
  Ledger::Entry finishing_room_;
  Ledger::Entry pixel_table_;
  Ledger::Entry result_table_;
  Ledger::Entry step_table_;
};

}  // namespace

PlanEstimate estimate_direct_sweep(const DirectRecipe& recipe) {
  const Sweep sweep(recipe);
  const Volume& filter = recipe.correlation.shapes.filter;
  const double packing = 2 * cycles_to_move(filter, filter.size) / recipe.threads;
  return {packing + sweep.blocks.cycles(recipe.threads), sweep.blocks.task.bytes,
          [sweep] { return std::make_shared<SweepPlan>(sweep); }};
}

}  // namespace faltung::cpu
