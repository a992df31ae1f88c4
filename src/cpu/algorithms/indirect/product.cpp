// Groups of several channels. A task takes a range of one phase's pixels and some strips of result
// channels. Long sums go in stages, each of which adds one chain to the output.
#include "algorithm/preparing_plan.hpp"
#include "cpu/algorithms/indirect/indirect.hpp"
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
constexpr Arrangement strip_arrangement{
    {group_axis, z_axis, y_axis, x_axis, channel_axis, outer_axis}};

struct IndirectProducts {
  IndirectProducts(const Correlation& correlation, int threads)
      : correlation(correlation),
        grids(list_phases(correlation)),
        team{threads},
        groups(correlation.shapes.result.size[group_axis]),
        inputs(correlation.shapes.image.size[channel_axis]),
        outputs(correlation.shapes.result.size[channel_axis]),
        vectors(ceil_div(outputs, kernels.lanes)),
        strips(ceil_div(vectors, kernels.strip_vectors)),
        stage_channels(ceil_div(inputs, ceil_div(inputs, most_chain))) {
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
    const bool has_stages = most_taps * inputs > most_chain;
    strip_parts = std::max(wanted, has_stages ? ceil_div(outputs, most_staged_channels) : 1);
    if (pixel_parts % threads != 0 && wanted > 1) strip_parts = round_up(strip_parts, threads);
    if (strip_parts > strips) {
      pixel_parts =
          std::min(ceil_div(pixels, Index{12}), pixel_parts * ceil_div(strip_parts, strips));
      strip_parts = strips;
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
    const double task = 0.9 * cycles_to_multiply(double(task_pixels), columns, depth) +
                        cycles_to_stream(filter_bytes) +
                        double(task_pixels) * taps * (2 + columns / 3) + 300;
    const Volume& filter = correlation.shapes.filter;
    return task * double(ceil_div<Index>(tasks(), team.threads)) +
           2 * cycles_to_move(filter, filter.size) / team.threads;
  }

  Correlation correlation;
  std::vector<PhaseGrid> grids;
  IndirectKernels kernels = indirect_kernels();
  Team team;
  Index groups;
  // In a group.
  Index inputs;
  Index outputs;
  Index vectors;
  Index strips;
  Index stage_channels;
  Index most_taps = 0;
  Index all_taps = 0;
  Index pixel_parts = 0;
  Index strip_parts = 0;
  Index task_pixels = 0;
};

class IndirectProductPlan final : public PreparingPlan, private IndirectProducts {
 public:
  explicit IndirectProductPlan(const IndirectProducts& products)
      : IndirectProducts(products), zeros_(inputs), padded_outputs_(vectors * kernels.lanes) {
    for (Index taps = 0; const PhaseGrid& grid : grids)
      first_taps_.push_back(std::exchange(taps, taps + grid.taps));
    const double filter =
        double(groups) * double(all_taps) * double(inputs) * double(padded_outputs_);
    packed_ = team.shared.reserve(filter, sizeof(float));
    input_table_ = team.own.reserve(double(most_taps * task_pixels), sizeof(float*));
    output_table_ = team.own.reserve(double(2 * task_pixels), sizeof(float*));
    bias_ = team.own.reserve(double(padded_outputs_), sizeof(float));
    if (padded_outputs_ != outputs)
      edge_ = team.own.reserve(double(task_pixels * width_of(strips - 1)), sizeof(float));
  }

  std::size_t workspace_bytes() const override { return team.workspace_bytes(); }
  std::size_t prepared_bytes() const override { return team.shared.bytes(); }

  void prepare(const void* w, void* prepared, void* workspace, Stream /*stream*/) const override {
    const Volume filter = correlation.bind({.w = w}).filter;
    team.for_each_task(groups * strips, workspace, [&](Index number, void* /*scratch*/) {
      const Index group = number / strips;
      const Index strip = number % strips;
      for (Index phase = 0; phase < std::ssize(grids); ++phase) {
        Window window = grids[phase].filter_window(correlation);
        window.first[outer_axis] = first_vector(strip) * kernels.lanes;
        window.count[outer_axis] = width_of(strip);
        window.first[group_axis] = group;
        window.count[channel_axis] = inputs;
        if (grids[phase].taps > 0)
          packer_.load(filter, window, strip_arrangement,
                       packed_.in(prepared) + strip_offset(group, phase, strip));
      }
    });
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    const Parties parties = correlation.bind(tensors);
    team.for_each_task(tasks(), workspace, [&](Index number, void* scratch) {
      run_task(parties, static_cast<const float*>(tensors.w), number, scratch);
    });
  }

 private:
  struct Task {
    Index group;
    Index phase;
    Range strips;
    std::span<float*> outputs;
    // Those of a last strip that the channels do not fill. They lie in scratch memory.
    std::span<float*> edge_outputs = {};
    const float* bias = nullptr;
    // What the next task will read, where that is worth asking for more than the filter is.
    std::uintptr_t next_image = 0;
    Index next_image_bytes = 0;
  };

  static Range part_of(Index count, Index parts, Index number) {
    const Index first = count / parts * number + std::min(number, count % parts);
    return {first, count / parts + (number < count % parts ? 1 : 0)};
  }

  Index width_of(Index strip) const {
    return (first_vector(strip + 1) - first_vector(strip)) * kernels.lanes;
  }

  Index strip_offset(Index group, Index phase, Index strip) const {
    return inputs * ((group * all_taps + first_taps_[phase]) * padded_outputs_ +
                     grids[phase].taps * first_vector(strip) * kernels.lanes);
  }

  void run_task(const Parties& parties, const float* filter, Index number, void* scratch) const {
    const Range own_strips = part_of(strips, strip_parts, number % strip_parts);
    const Index phase = number / strip_parts % std::ssize(grids);
    const Index rest = number / strip_parts / std::ssize(grids);
    const PhaseGrid& grid = grids[phase];
    const Range pixels =
        part_of(grid.results[outer_axis] * grid.pixels(), pixel_parts, rest % pixel_parts);
    if (pixels.count == 0) return;
    Task task{rest / pixel_parts,
              phase,
              own_strips,
              {output_table_.in(scratch).as<float*>(), std::size_t(pixels.count)}};
    const PixelLister lister{correlation, grid, parties, task.group, zeros_.data()};
    list_pixels(lister, pixels, task, scratch);
    note_next_image(lister, pixels, task);
    const Index first = first_vector(own_strips.first) * kernels.lanes;
    const Index end = first_vector(own_strips.first + own_strips.count) * kernels.lanes;
    if (parties.bias) {
      const Volume& given = *parties.bias;
      const float* const from = given.data.as<float>() + task.group * given.stride[group_axis];
      auto* const bias = bias_.in(scratch).as<float>();
      for (Index at = first; at < end; ++at)
        bias[at] = at < outputs ? from[at * given.stride[channel_axis]] : 0;
      task.bias = bias;
    }
    const Index edge = first_vector(strips - 1) * kernels.lanes;
    if (end > outputs) task.edge_outputs = make_edge(task.outputs, edge, scratch);
    add_stages(task, filter, scratch);
    for (std::size_t at = 0; at < task.edge_outputs.size(); ++at)
      std::copy_n(task.edge_outputs[at], outputs - edge, task.outputs[at] + edge);
    kernels.activate({task.outputs, first, nullptr, correlation.epilogue},
                     std::min(end, outputs) - first);
  }

  void list_pixels(const PixelLister& lister, Range pixels, const Task& task, void* scratch) const {
    const PhaseGrid& grid = lister.grid;
    const CorrelationAxis& along = correlation.along(x_axis);
    for (Index done = 0; done < pixels.count;) {
      const Coordinates place = grid.place_of(pixels.first + done);
      const Index count = std::min(pixels.count - done, grid.results[x_axis] - place[x_axis]);
      lister.list_outputs(place, task.outputs.subspan(done, count));
      const Index first = grid.phases[x_axis].start + place[x_axis] * along.image_step;
      const float** table = input_table_.in(scratch).as<const float*>() + done;
      for (Index z = 0; z < grid.phases[z_axis].taps; ++z) {
        for (Index y = 0; y < grid.phases[y_axis].taps; ++y) {
          const float* const row = lister.image_row(place, z, y);
          for (Index x = 0; x < grid.phases[x_axis].taps; ++x, table += task_pixels)
            lister.list_inputs(row, first + x * along.tap_step, along.image_step,
                               {table, std::size_t(count)});
        }
      }
      done += count;
    }
  }

  void note_next_image(const PixelLister& lister, Range pixels, Task& task) const {
    const PhaseGrid& grid = lister.grid;
    const Index next = pixels.first + pixels.count;
    const bool keeps_filter =
        all_taps * inputs * padded_outputs_ <= most_kept_filter && strip_parts == 1;
    if (!keeps_filter || grid.taps == 0 || next == grid.results[outer_axis] * grid.pixels()) return;
    const Coordinates place = grid.place_of(next);
    const float* const row =
        lister.image_row(place, grid.phases[z_axis].taps - 1, grid.phases[y_axis].taps - 1);
    if (row == nullptr || lister.parties.image.stride[x_axis] != inputs ||
        correlation.along(x_axis).image_step != 1)
      return;
    const Index pixel_bytes = inputs * Index{sizeof(float)};
    task.next_image = reinterpret_cast<std::uintptr_t>(row) + place[x_axis] * pixel_bytes;
    task.next_image_bytes = pixels.count * pixel_bytes;
  }

  std::span<float*> make_edge(std::span<float*> pixels, Index edge, void* scratch) const {
    const std::span table(pixels.data() + task_pixels, pixels.size());
    const Index width = width_of(strips - 1);
    for (std::size_t at = 0; at < pixels.size(); ++at) {
      table[at] = edge_.in(scratch).as<float>() + Index(at) * width;
      if (correlation.epilogue.beta != 0)
        std::fill(std::copy_n(pixels[at] + edge, outputs - edge, table[at]), table[at] + width,
                  0.0F);
    }
    return table;
  }

  void add_stages(const Task& task, const float* filter, void* scratch) const {
    const Index taps = grids[task.phase].taps;
    const Index stage_taps = std::max<Index>(1, most_chain / inputs);
    const Index pieces = taps == 0 ? 1 : ceil_div(inputs, stage_channels);
    const Index stages = std::max<Index>(1, ceil_div(taps, stage_taps)) * pieces;
    const auto product_of = [&](Index stage, Index strip) {
      const Index tap = stage / pieces * stage_taps;
      const Index channel = stage % pieces * stage_channels;
      const Index first = first_vector(strip) * kernels.lanes;
      const bool is_edge = strip == strips - 1 && !task.edge_outputs.empty();
      IndirectOutput output{is_edge ? task.edge_outputs : task.outputs, is_edge ? 0 : first,
                            stage == 0 && task.bias != nullptr ? task.bias + first : nullptr,
                            correlation.epilogue};
      if (stage > 0) output.epilogue.beta = 1;
      if (stage + 1 < stages) output.epilogue.activation = Activation::none;
      return IndirectProduct{input_table_.in(scratch).as<const float*>() + tap * task_pixels,
                             task_pixels,
                             std::min(stage_taps, taps - tap),
                             {channel, std::min(stage_channels, inputs - channel)},
                             filter + strip_offset(task.group, task.phase, strip) +
                                 (tap * inputs + channel) * width_of(strip),
                             first_vector(strip + 1) - first_vector(strip),
                             0,
                             0,
                             output};
    };
    const Index products = stages * task.strips.count;
    const Index image_share = task.next_image_bytes / products;
    IndirectProduct next = product_of(0, task.strips.first);
    for (Index number = 0, stage = 0, strip = 0; number < products; ++number) {
      IndirectProduct product = next;
      strip = strip + 1 == task.strips.count ? 0 : strip + 1;
      stage += strip == 0 ? 1 : 0;
      if (stage < stages) next = product_of(stage, task.strips.first + strip);
      if (image_share > 0) {
        product.next_address = task.next_image + number * image_share;
        product.next_bytes = image_share;
      } else if (stage < stages) {
        product.next_address = reinterpret_cast<std::uintptr_t>(next.filter);
        product.next_bytes =
            next.taps * next.channels.count * next.vectors * kernels.lanes * Index{sizeof(float)};
      }
      kernels.multiply(product);
    }
  }

  TilePacker packer_{DType::f32, DType::f32};
  std::vector<float> zeros_;
  Index padded_outputs_;
  // Of each phase, among the taps of all.
  std::vector<Index> first_taps_;
  Ledger::Entry packed_;
  Ledger::Entry input_table_;
  Ledger::Entry output_table_;
  Ledger::Entry bias_;
  Ledger::Entry edge_;
};

}  // namespace

PlanEstimate estimate_indirect_product(const Correlation& correlation, int threads) {
  const IndirectProducts products(correlation, threads);
  return {products.cycles(), double(products.most_taps * products.task_pixels) * sizeof(float*),
          [products] { return std::make_shared<IndirectProductPlan>(products); }};
}

}  // namespace faltung::cpu
