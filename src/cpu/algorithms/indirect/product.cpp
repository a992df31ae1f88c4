// Groups of several channels. A task takes a range of one phase's pixels and some strips of result
// channels. Long sums go in stages, each of which adds one chain to the output.
#include <numeric>

#include "cpu/algorithms/indirect/pixel_tables.hpp"
#include "cpu/kernels/pointwise.hpp"
#include "cpu/tiling/costs.hpp"
#include "cpu/tiling/tasks.hpp"

namespace faltung::cpu {
namespace {

// A stage of this many pixels, and as many sums as that, each fill a third of a 512 KiB cache.
constexpr Index most_pixels = 168;
constexpr Index most_staged_channels = 256;
// Each task streams its part of the filter, which takes this many pixels to repay.
constexpr Index least_pixels = 48;
// A filter of this many elements stays in the cache from one task to the next.
constexpr Index most_kept_filter = 32768;
constexpr Index tasks_per_thread = 4;
constexpr double least_packed_elements = 16384;
constexpr Arrangement strip_arrangement{
    {group_axis, z_axis, y_axis, x_axis, channel_axis, outer_axis}};

struct IndirectProducts {
  IndirectProducts(const Correlation& correlation, int threads, bool by_tap)
      : correlation(correlation),
        by_tap(by_tap),
        grids(list_phases(correlation)),
        team{threads},
        groups(correlation.shapes.result.size[group_axis]),
        inputs(correlation.shapes.image.size[channel_axis]),
        outputs(correlation.shapes.result.size[channel_axis]),
        vectors(ceil_div(outputs, kernels.lanes)),
        strips(ceil_div(vectors, kernels.strip_vectors)) {
    // One vector alone would wait on its own sums, so it joins a strip where that has room.
    if (vectors > 1 && vectors % 2 == 1 && kernels.strip_vectors == 2) --strips;
    for (const PhaseGrid& grid : grids) {
      most_taps = std::max(most_taps, grid.taps);
      all_taps += grid.taps;
    }
    cut_into_tasks();
  }

  void cut_into_tasks() {
    const Index pixels = grids[0].results[outer_axis] * grids[0].pixels();
    const Index others = groups * std::ssize(grids);
    const Index threads = team.threads;
    pixel_parts = ceil_div(pixels, most_pixels);
    if (others * pixel_parts < tasks_per_thread * threads && pixels >= least_pixels * threads)
      pixel_parts = round_up(pixel_parts, threads);
    const Index wanted =
        threads == 1 ? 1 : ceil_div(tasks_per_thread * threads, others * pixel_parts);
    const bool has_stages = by_tap || most_taps * inputs > most_chain;
    strip_parts = std::max(wanted, has_stages ? ceil_div(outputs, most_staged_channels) : 1);
    if (pixel_parts % threads != 0 && wanted > 1) strip_parts = round_up(strip_parts, threads);
    if (strip_parts > strips) {
      pixel_parts =
          std::min(ceil_div(pixels, Index{12}), pixel_parts * ceil_div(strip_parts, strips));
      strip_parts = strips;
      const Index round = threads / std::gcd(threads, others * strips);
      if (pixel_parts > round) pixel_parts -= pixel_parts % round;
    }
    // Parts that differ by a strip cost more than fewer parts do.
    while (strip_parts > 1 && strips < 4 * strip_parts && strips % strip_parts != 0) ++strip_parts;
    task_pixels = ceil_div(pixels, pixel_parts);
  }

  Index tasks() const { return groups * pixel_parts * std::ssize(grids) * strip_parts; }
  Index first_vector(Index strip) const {
    return strip == strips ? vectors : strip * kernels.strip_vectors;
  }

  double cycles() const {
    const double taps = double(all_taps) / double(grids.size());
    const double depth = taps * double(inputs);
    const double columns = double(vectors) / double(strip_parts);
    const double filter_bytes = depth * columns * double(kernels.lanes * sizeof(float));
    const double share = grids[0].tiled_share(correlation);
    const double seeing = double(task_pixels) * share * grids[0].visible_share(correlation, x_axis);
    const double products =
        by_tap ? taps * cycles_to_multiply(std::max(seeing, 1.0), columns, double(inputs))
               : cycles_to_multiply(double(task_pixels), columns, depth * share);
    const double addresses =
        gathers_patches(correlation)
            ? 1 + depth / 12
            : taps / double(joins ? std::max<Index>(grids[0].phases[x_axis].taps, 1) : 1);
    const double task = 0.9 * products + cycles_to_stream(filter_bytes) +
                        double(task_pixels) * addresses * (2 + columns / 3) + 300;
    const Volume& filter = correlation.shapes.filter;
    return task * double(ceil_div<Index>(tasks(), team.threads)) +
           2 * cycles_to_move(filter, filter.size) / team.threads;
  }

  Correlation correlation;
  bool by_tap;
  std::vector<PhaseGrid> grids;
  IndirectKernels kernels = indirect_kernels();
  bool joins = !by_tap && joins_taps(correlation);
  Team team;
  Index groups;
  // In a group.
  Index inputs;
  Index outputs;
  Index vectors;
  Index strips;
  Index most_taps = 0;
  Index all_taps = 0;
  Index pixel_parts = 0;
  Index strip_parts = 0;
  Index task_pixels = 0;
};

class IndirectProductPlan final : public RowPlan, private IndirectProducts {
 public:
  explicit IndirectProductPlan(const IndirectProducts& products)
      : IndirectProducts(products),
        tables_(correlation, most_taps, task_pixels, joins, team.own),
        padded_outputs_(vectors * kernels.lanes) {
    for (Index taps = 0; const PhaseGrid& grid : grids)
      first_taps_.push_back(std::exchange(taps, taps + grid.taps));
    const double filter =
        double(groups) * double(all_taps) * double(inputs) * double(padded_outputs_);
    packed_ = team.shared.reserve(filter, sizeof(float));
    const auto most_parts = static_cast<Index>(filter / least_packed_elements);
    packing_parts_ =
        std::clamp<Index>(std::min<Index>(most_parts, team.threads) / (groups * strips), 1,
                          ceil_div(inputs, kernels.lanes));
  }

  std::size_t workspace_bytes() const override { return team.workspace_bytes(); }
  std::size_t prepared_bytes() const override { return team.shared.bytes(); }

  void prepare(const void* w, void* prepared, void* workspace, Stream /*stream*/) const override {
    const Volume filter = correlation.bind({.w = w}).filter;
    const Index parts = packing_parts_;
    team.for_each_task(groups * strips * parts, workspace, [&](Index number, void* /*scratch*/) {
      pack(filter, number / parts / strips, number / parts % strips,
           part_of(inputs, parts, number % parts), packed_.in(prepared));
    });
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    const Parties parties = correlation.bind(tensors);
    team.for_each_task(tasks(), workspace, [&](Index number, void* scratch) {
      const Index rest = number / strip_parts / std::ssize(grids);
      const PhaseGrid& grid = grids[number / strip_parts % std::ssize(grids)];
      const PixelLister lister{correlation, grid, parties, rest / pixel_parts, tables_.zeros()};
      Task task{static_cast<const float*>(tensors.w),
                part_of(grid.results[outer_axis] * grid.pixels(), pixel_parts, rest % pixel_parts),
                part_of(strips, strip_parts, number % strip_parts)};
      if (task.pixels.count == 0) return;
      if (keeps_filter()) task.next_image = image_after(lister, task.pixels);
      run_task(lister, task, scratch);
    });
  }

  void run_rows(const RowJob& job, void* scratch) const override {
    const PhaseGrid& grid = grids[0];
    const Index first = job.sample * grid.pixels() + job.rows.first * grid.results[x_axis];
    const Index pixels = job.rows.count * grid.results[x_axis];
    const Index parts = ceil_div(pixels, task_pixels);
    for (Index number = 0; number < groups * parts; ++number) {
      const PixelLister lister{correlation,     grid,     job.parties, number / parts,
                               tables_.zeros(), job.rings};
      Task task{job.filter, part_of(pixels, parts, number % parts), {0, strips}, job.to_old};
      task.pixels.first += first;
      if (job.rings.image == 0 && keeps_filter())
        task.next_image = image_after(lister, task.pixels);
      run_task(lister, task, scratch);
    }
  }

 private:
  struct Task {
    const float* filter;
    Range pixels;
    Range strips;
    std::uintptr_t to_old = 0;
    // Where that is worth asking for more than the filter is.
    NextBytes next_image = {};
  };

  Index width_of(Index strip) const {
    return (first_vector(strip + 1) - first_vector(strip)) * kernels.lanes;
  }

  Index strip_offset(Index group, Index phase, Index strip) const {
    return inputs * ((group * all_taps + first_taps_[phase]) * padded_outputs_ +
                     grids[phase].taps * first_vector(strip) * kernels.lanes);
  }

  Range channels_of(Range some_strips) const {
    const Index first = first_vector(some_strips.first) * kernels.lanes;
    const Index end = first_vector(some_strips.first + some_strips.count) * kernels.lanes;
    return {first, std::min(end, outputs) - first};
  }

  void pack(const Volume& filter, Index group, Index strip, Range channels, Pointer packed) const {
    for (Index phase = 0; phase < std::ssize(grids); ++phase) {
      if (grids[phase].taps == 0) continue;
      Window window = grids[phase].filter_window(correlation);
      window.first[outer_axis] = first_vector(strip) * kernels.lanes;
      window.count[outer_axis] = width_of(strip);
      window.first[group_axis] = group;
      window.count[channel_axis] = inputs;
      const Volume tile =
          make_tile(packed + (strip_offset(group, phase, strip) + channels.first * width_of(strip)),
                    window.count, strip_arrangement);
      window.first[channel_axis] = channels.first;
      window.count[channel_axis] = channels.count;
      packer_.load(filter, window, tile);
    }
  }

  void run_task(const PixelLister& lister, const Task& task, void* scratch) const {
    const auto [input, pixels] = tables_.list(lister, task.pixels, scratch);
    const Range channels = channels_of(task.strips);
    const IndirectOutput output{pixels,
                                channels.first,
                                channels.count,
                                tables_.gather_bias(lister, channels, scratch),
                                correlation.epilogue,
                                task.to_old};
    if (by_tap) {
      add_single_taps(lister, task, input, output, scratch);
    } else {
      add_stages(lister, task, input, output, scratch);
    }
    kernels.activate(output);
  }

  // No tap reaches all results, so products without taps begin and end the epilogue.
  void add_single_taps(const PixelLister& lister, const Task& task, const IndirectInput& all,
                       IndirectOutput output, void* scratch) const {
    IndirectInput none = all;
    none.taps = 0;
    const Activation activation = std::exchange(output.epilogue.activation, Activation::none);
    add_stages(lister, task, none, output, scratch);
    output.bias = nullptr;
    output.to_old = 0;
    output.epilogue.beta = 1;
    add_stages(lister, task, all, output, scratch);
    output.epilogue.activation = activation;
    if (activation != Activation::none) add_stages(lister, task, none, output, scratch);
  }

  bool has_small_filter() const { return all_taps * inputs * padded_outputs_ <= most_kept_filter; }
  bool keeps_filter() const { return has_small_filter() && strip_parts == 1; }

  // The bias of `whole` starts at the group's first channel.
  void add_stages(const PixelLister& lister, const Task& task, const IndirectInput& all,
                  const IndirectOutput& whole, void* scratch) const {
    const Index phase = &lister.grid - grids.data();
    const Index depth = all.channels.count;
    const Index stage_taps = by_tap ? 1 : std::max<Index>(1, most_chain / depth);
    const Index pieces = all.taps == 0 ? 1 : ceil_div(depth, most_chain);
    const Index stage_channels = ceil_div(depth, pieces);
    const Index stages = std::max<Index>(1, ceil_div(all.taps, stage_taps)) * pieces;
    const Index end = task.strips.first + task.strips.count;
    const bool is_pointwise = is_pointwise_ && all.taps > 0;
    // With few terms, one strip after the other would each write a line of all pixels.
    const auto strips_from = [&](Index strip) {
      const Index even = width_of(end - 1) == width_of(0) ? end : end - 1;
      return is_pointwise && has_small_filter() ? std::max<Index>(even - strip, 1) : 1;
    };
    const auto product_of = [&](Index stage, Index strip) {
      const Index tap = stage / pieces * stage_taps;
      const Index channel = stage % pieces * stage_channels;
      const auto [first, count] = channels_of({strip, strips_from(strip)});
      IndirectOutput output{whole.pixels, first, count, nullptr, whole.epilogue};
      if (stage == 0) {
        output.bias = whole.bias == nullptr ? nullptr : whole.bias + first;
        output.to_old = whole.to_old;
      } else {
        output.epilogue.beta = 1;
      }
      if (stage + 1 < stages) output.epilogue.activation = Activation::none;
      return IndirectProduct{{all.table + tap * all.pitch,
                              all.pitch,
                              std::min(stage_taps, all.taps - tap),
                              {channel, std::min(stage_channels, depth - channel)},
                              all.zeros},
                             task.filter + strip_offset(lister.group, phase, strip) +
                                 (tap * depth + channel) * width_of(strip),
                             {},
                             output};
    };
    const Index image_share = task.next_image.count / (stages * task.strips.count);
    NextBytes image{task.next_image.address, 0};
    IndirectProduct next = product_of(0, task.strips.first);
    std::span<float* const> pixels = whole.pixels;
    for (Index stage = 0, strip = task.strips.first; stage < stages;) {
      IndirectProduct product = next;
      if (by_tap && all.taps > 0 && stage % pieces == 0 && strip == task.strips.first)
        pixels = tables_.keep_visible(stage / pieces, whole.pixels, scratch);
      product.output.pixels = pixels;
      const Index count = strips_from(strip);
      if (strip += count; strip == end) {
        strip = task.strips.first;
        ++stage;
      }
      // The thread is likely to go on with the strips after these, or with the first.
      next = stage < stages ? product_of(stage, strip) : product_of(0, end % strips);
      image = {image.address + image.count, count * image_share};
      product.next = image_share > 0 ? image : filter_of(next);
      if (!pixels.empty())
        multiply(product, {count, all.taps * depth * width_of(0), tables_.offsets()});
    }
  }

  NextBytes filter_of(const IndirectProduct& product) const {
    const Index terms = product.input.taps * product.input.channels.count;
    return {reinterpret_cast<std::uintptr_t>(product.filter),
            terms * round_up(product.output.channels, kernels.lanes) * Index{sizeof(float)}};
  }

  void multiply(const IndirectProduct& product, const Strips& some) const {
    if (is_pointwise_ && product.input.taps > 0) {
      multiply_pointwise_(product, some);
    } else {
      kernels.multiply(product);
    }
  }

  bool suits_pointwise_kernel() const {
    const auto is_unpadded = [&](Axis axis) {
      const CorrelationAxis& along = correlation.along(axis);
      const Index first = along.phases[0].start;
      return first >= 0 && first + (grids[0].results[axis] - 1) * along.image_step <
                               correlation.shapes.image.size[axis];
    };
    const bool has_one_tap =
        grids.size() == 1 && all_taps == 1 && std::ranges::all_of(spatial_axes, is_unpadded);
    return ((has_one_tap || by_tap) && has_plain_results(correlation)) ||
           gathers_patches(correlation);
  }

  PointwiseKernel multiply_pointwise_ = pointwise_kernel();
  bool is_pointwise_ = suits_pointwise_kernel();
  TilePacker packer_{DType::f32, DType::f32};
  PixelTables tables_;
  Index padded_outputs_;
  Index packing_parts_ = 1;
  // Of each phase, among the taps of all.
  std::vector<Index> first_taps_;
  Ledger::Entry packed_;
};

}  // namespace

PlanEstimate estimate_indirect_product(const Correlation& correlation, int threads, Form form) {
  const IndirectProducts products(correlation, threads, form == Form::by_tap);
  return {products.cycles(), double(products.most_taps * products.task_pixels) * sizeof(float*),
          [products] { return std::make_shared<IndirectProductPlan>(products); }};
}

}  // namespace faltung::cpu
