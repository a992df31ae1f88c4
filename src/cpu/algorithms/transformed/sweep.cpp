// Forward and backward-data by a transform. A task transforms its tiles, multiplies each point's
// matrices, and transforms a strip of result channels back as soon as it is complete.
#include "algorithm/preparing_plan.hpp"
#include "cpu/algorithms/transformed/tiler.hpp"
#include "cpu/tiling/blocking.hpp"
#include "cpu/tiling/costs.hpp"

namespace faltung::cpu {
namespace {

// Blocks have tiles on the x axis.
struct TransformedSweep : Tiler {
  TransformedSweep(const TransformRecipe& recipe, bool shares_filter)
      : Tiler(recipe),
        shares_filter(shares_filter),
        channels(correlation.shapes.image.size[channel_axis]),
        depth_taps(correlation.shapes.filter.size[z_axis]),
        strip(tools.strip_for(correlation.shapes.result.size[channel_axis])) {
    const double per_channel = bytes_of(double(strip * tools.bundle()));
    const Index grain = tools.channels_per_vector();
    const auto wanted = std::max(grain, static_cast<Index>(2 * tools.cache_bytes / per_channel));
    stage = std::min(channels, round_up(ceil_div(channels, ceil_div(channels, wanted)), grain));

    Coordinates size = tools.in_vectors(correlation.shapes.result.size, channel_axis);
    size = {1, 1, 1, tile_count(), size[group_axis] / tools.bundle(), size[channel_axis]};
    BlockingLimits limits{
        .bytes = shares_filter ? 4 * tools.cache_bytes : 2 * tools.spectrum_bytes(),
        .threads = threads};
    limits.grain[x_axis] = channels == 1 ? 1 : 6;
    limits.grain[channel_axis] = strip;
    limits.most[group_axis] = 1;
    blocks =
        choose_blocking(size, limits, [&](const Coordinates& block) { return appraise(block); });
  }

  Index stages() const { return depth_taps * ceil_div(channels, stage); }
  Index strips() const { return ceil_div(blocks.size[channel_axis], strip); }
  double bytes_of(double elements_per_point) const {
    return elements_per_point * double(transform.points) * double(tools.real_bytes);
  }

  double image_elements(Index tiles) const {
    return Spectrum::most_elements(double(tiles), double(row_elements(stage)));
  }
  double strip_elements(Index rows) const {
    return Spectrum::most_elements(double(rows), double(row_elements(strip)));
  }
  // With one stage, each strip is done before the next begins.
  Index open_strips(const Coordinates& block) const {
    return stages() == 1 ? 1 : ceil_div(block[channel_axis], strip);
  }

  double cycles_for_filter_strip() const {
    Coordinates taps = correlation.shapes.filter.size;
    taps = {strip, 1, taps[y_axis], taps[x_axis], tools.bundle(), stage};
    return cycles_to_move(correlation.shapes.filter, taps) +
           double(stage * row_elements(strip)) / double(tools.vector()) * transform.cycles * 0.6;
  }

  Appraisal appraise(const Coordinates& block) const {
    const Index tiles = block[x_axis];
    const double columns = double(row_elements(strip)) / double(tools.vector());
    const double filter = shares_filter ? 2 * cycles_to_stream(bytes_of(strip_elements(stage)))
                                        : cycles_for_filter_strip();
    const double per_strip =
        double(transform.points) * cycles_to_multiply(double(tiles), columns, double(stage)) +
        filter;
    const double strip_count = double(block[channel_axis]) / double(strip);
    return {double(stages()) * (cycles_for_image(tiles, stage) + strip_count * per_strip) +
                strip_count * cycles_for_result(tiles, strip),
            bytes_of(image_elements(tiles) + double(open_strips(block)) * strip_elements(tiles))};
  }

  bool shares_filter;
  Index channels;
  Index depth_taps;
  Index strip;
  // The image's channels in one spectrum.
  Index stage = 0;
  Blocking blocks{};
};

class TransformedSweepPlan final : public PreparingPlan, private TransformedSweep {
 public:
  explicit TransformedSweepPlan(const TransformedSweep& sweep)
      : TransformedSweep(sweep), team_{threads} {
    const Index tiles = blocks.block[x_axis];
    const auto points = static_cast<double>(transform.points);
    Ledger& own = team_.own;
    reserve(own, tiles, std::max(stage, strip));
    image_ = own.reserve(points * image_elements(tiles), tools.real_bytes);
    sums_ = own.reserve(points * strip_elements(tiles) * double(open_strips(blocks.block)),
                        tools.real_bytes);
    taps_ = own.reserve(tile_elements(filter_window({}).count, filter_arrangement(tools.lanes)),
                        tools.real_bytes);
    const double filter = points * strip_elements(stage);
    filter_ = shares_filter
                  ? team_.shared.reserve(filter * double(filter_strips()), tools.real_bytes)
                  : own.reserve(filter, tools.real_bytes);
    row_table_ = own.reserve_table(double(tiles));
    column_table_ = own.reserve_table(double(strip));
    step_table_ = own.reserve_table(double(stage));
  }

  std::size_t workspace_bytes() const override { return team_.workspace_bytes(); }

  std::size_t prepared_bytes() const override { return team_.shared.bytes(); }

  void prepare(const void* w, void* prepared, void* workspace, Stream /*stream*/) const override {
    const Volume filter = correlation.bind({.w = w}).filter;
    team_.for_each_task(filter_strips(), workspace, [&](Index number, void* scratch) {
      const Strip one{number / strips() / stages(), number / strips() % stages(),
                      number % strips()};
      transform_filter(filter, one, shared_filter(prepared, one), scratch);
    });
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    const Parties parties = correlation.bind(tensors);
    team_.for_each_task(blocks.tasks(), workspace, [&](Index number, void* scratch) {
      convolve(parties, blocks.window(number), const_cast<void*>(tensors.w), scratch);
    });
  }

 private:
  // A part of the filter that is multiplied at once.
  struct Strip {
    Index bundle = 0;
    Index stage = 0;
    Index number = 0;
  };

  Index filter_strips() const { return blocks.size[group_axis] * stages() * strips(); }
  Index first_channel(Index stage_number) const { return stage_number / depth_taps * stage; }

  Window filter_window(const Strip& one) const {
    const Index first = first_channel(one.stage);
    Window window{.first = {one.number * strip, 0, 0, 0, one.bundle * tools.bundle(), first},
                  .count = {strip, 1, 1, 1, tools.bundle(), std::min(stage, channels - first)}};
    for (const Axis axis : spatial_axes) {
      const CorrelationAxis& along = correlation.along(axis);
      window.first[axis] = along.phases[0].first_tap;
      window.count[axis] = axis == z_axis ? 1 : along.phases[0].taps;
      window.step[axis] = along.filter_step;
    }
    window.first[z_axis] += one.stage % depth_taps * window.step[z_axis];
    return window;
  }

  // One of several spectra of a strip's width that follow each other.
  Spectrum strip_spectrum(Pointer room, Index rows, Index number) const {
    Spectrum spectrum(room, rows, row_elements(strip));
    spectrum.data = room + number * transform.points * spectrum.point_stride;
    return spectrum;
  }

  Spectrum shared_filter(void* prepared, const Strip& one) const {
    return strip_spectrum(filter_.in(prepared), stage,
                          (one.bundle * stages() + one.stage) * strips() + one.number);
  }

  void transform_filter(const Volume& filter, const Strip& one, const Spectrum& spectrum,
                        void* scratch) const {
    const Volume taps = tools.porter.load(filter, filter_window(one),
                                          filter_arrangement(tools.lanes), taps_.in(scratch));
    transform_taps(transform.kernels.filter, taps, spectrum, scratch);
  }

  void convolve(const Parties& parties, const Window& block, void* prepared, void* scratch) const {
    const Destination destination{parties.result, parties.bias, correlation.epilogue};
    const Index tiles = block.count[x_axis];
    const Index bundle = block.first[group_axis];
    const Spectrum image(image_.in(scratch), tiles, row_elements(stage));
    for (Index stage_number = 0; stage_number < stages(); ++stage_number) {
      const Index first = first_channel(stage_number);
      const Batch inputs{block.first[x_axis], tiles, bundle, first,
                         std::min(stage, channels - first)};
      transform_image(parties.image, inputs, stage_number % depth_taps, image, scratch);
      for (Index done = 0; done < block.count[channel_axis]; done += strip) {
        const Batch results{inputs.first_tile, tiles, bundle, block.first[channel_axis] + done,
                            std::min(strip, block.count[channel_axis] - done)};
        const Strip one{bundle, stage_number, results.first_channel / strip};
        const Spectrum filter = shares_filter ? shared_filter(prepared, one)
                                              : strip_spectrum(filter_.in(scratch), stage, 0);
        if (!shares_filter) transform_filter(parties.filter, one, filter, scratch);
        const Spectrum sums =
            strip_spectrum(sums_.in(scratch), tiles, stages() == 1 ? 0 : done / strip);
        tools.multiply(
            {image.data,
             filter.data,
             sums.data,
             list_offsets(row_table_.in(scratch).as<Offsets>(),
                          {{tiles, image.row_stride, sums.row_stride}}),
             list_offsets(column_table_.in(scratch).as<Offsets>(),
                          {{results.channels / tools.channels_per_vector(), tools.vector(),
                            tools.vector()}}),
             list_offsets(step_table_.in(scratch).as<Offsets>(),
                          {{inputs.channels, tools.bundle(), filter.row_stride}}),
             stage_number > 0,
             {transform.points, image.point_stride, filter.point_stride, sums.point_stride}});
        if (stage_number + 1 == stages()) deliver_result(sums, results, destination, scratch);
      }
    }
  }

  Team team_;
  Ledger::Entry image_;
  Ledger::Entry sums_;
  Ledger::Entry taps_;
  Ledger::Entry filter_;
  Ledger::Entry row_table_;
  Ledger::Entry column_table_;
  Ledger::Entry step_table_;
};

}  // namespace

Draft draft_transformed_sweep(const TransformRecipe& recipe, bool shares_filter) {
  const TransformedSweep sweep(recipe, shares_filter);
  const double strip_bytes = sweep.bytes_of(sweep.strip_elements(sweep.stage));
  const double strips =
      double(sweep.blocks.size[group_axis]) * double(sweep.stages() * sweep.strips());
  const double ahead =
      strips * (sweep.cycles_for_filter_strip() + 4 * cycles_to_stream(strip_bytes));
  return {sweep.blocks.cycles(recipe.threads) + (shares_filter ? ahead / recipe.threads : 0),
          sweep.blocks.task.bytes + strip_bytes,
          [sweep] { return std::make_shared<TransformedSweepPlan>(sweep); }};
}

}  // namespace faltung::cpu
