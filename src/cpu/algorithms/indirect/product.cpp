// Groups of several channels in f32. Long sums go in stages, each of which adds one chain to the
// output.
#include "cpu/algorithms/indirect/pixel_tables.hpp"
#include "cpu/algorithms/indirect/strips.hpp"
#include "cpu/kernels/pointwise.hpp"

namespace faltung::cpu {
namespace {

constexpr double least_packed_elements = 16384;

class IndirectProductPlan final : public RowPlan, private StripLayout {
 public:
  explicit IndirectProductPlan(const StripLayout& layout)
      : StripLayout(layout),
        tables_(correlation, most_taps, task_pixels, joins, team.own),
        packed_(team.shared.reserve(filter_floats(), sizeof(float))) {
    const auto most_parts = static_cast<Index>(filter_floats() / least_packed_elements);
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
      const Share share = share_of(number);
      const PixelLister lister{correlation, grids[share.phase], parties, share.group,
                               tables_.zeros()};
      Task task{static_cast<const float*>(tensors.w), share.pixels, share.strips};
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

  void pack(const Volume& filter, Index group, Index strip, Range channels, Pointer packed) const {
    for (Index phase = 0; phase < std::ssize(grids); ++phase) {
      if (grids[phase].taps == 0) continue;
      const Volume tile =
          make_tile(packed + (strip_offset(group, phase, strip) + channels.first * width_of(strip)),
                    strip_window(group, phase, strip, {0, inputs}).count, strip_arrangement);
      packer_.load(filter, strip_window(group, phase, strip, channels), tile);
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
  Ledger::Entry packed_;
  Index packing_parts_ = 1;
};

}  // namespace

PlanEstimate estimate_indirect_product(const Correlation& correlation, int threads, Form form) {
  const StripLayout layout(correlation, threads, form == Form::by_tap);
  return {layout.cycles(), layout.table_bytes(),
          [layout] { return std::make_shared<IndirectProductPlan>(layout); }};
}

}  // namespace faltung::cpu
