// Depthwise layers. A task takes a piece of one row of results, in every phase.
#include "cpu/algorithms/indirect/slide_tables.hpp"
#include "cpu/tiling/costs.hpp"
#include "cpu/tiling/tasks.hpp"
#include "problem/element.hpp"

namespace faltung::cpu {
namespace {

constexpr Index least_tasks_per_thread = 6;
constexpr Index least_part_vectors = 8;

// The fewest results to spare, where a narrow kernel loads more for each.
Index width_for(Index results) {
  return std::ranges::min(slide_widths, {},
                          [&](Index width) { return ceil_div(results, width) * (width + 1); });
}

struct IndirectSlides {
  IndirectSlides(const Correlation& correlation, int threads, bool streams)
      : correlation(correlation.dtype == DType::bf16 ? in_pairs(correlation) : correlation),
        streams(streams),
        grids(list_phases(correlation)),
        team{threads},
        channels(correlation.shapes.result.size[group_axis]),
        vectors(ceil_div(channels, kernels.lanes)),
        results(grids[0].results) {
    for (const PhaseGrid& grid : grids) all_taps += grid.taps;
    piece = piece_for(results[x_axis], channels);
    piece = round_up(piece, width_for(piece));
    const Index wanted = threads == 1 ? 1 : ceil_div(least_tasks_per_thread * threads, tasks());
    const Index parts = std::clamp<Index>(vectors / least_part_vectors, 1, wanted);
    part_vectors = vectors / parts;
    channel_parts = parts;
  }

  Index tasks() const { return count_pieces(results, piece) * channel_parts; }

  double cycles() const {
    const double sums = double(piece) * double(vectors) / double(channel_parts);
    const auto phases = static_cast<double>(grids.size());
    const double task = sums * (0.6 * double(all_taps) + 3 * phases) + 300 * phases;
    return task * double(ceil_div<Index>(tasks(), team.threads)) +
           100 * double(vectors) / team.threads;
  }

  Correlation correlation;
  bool streams;
  std::vector<PhaseGrid> grids;
  IndirectKernels kernels = indirect_kernels(correlation.dtype);
  Team team;
  Index channels;
  Index vectors;
  // Of the first phase, which has the most.
  Coordinates results;
  Index all_taps = 0;
  Index piece = 0;
  // The last part also takes what is left over.
  Index channel_parts = 1;
  Index part_vectors = 0;
};

class IndirectSlidePlan final : public RowPlan, private IndirectSlides {
 public:
  explicit IndirectSlidePlan(const IndirectSlides& slides)
      : IndirectSlides(slides), tables_(correlation, piece + slide_widths[0], team.own, !streams) {
    packed_ =
        team.shared.reserve(double(vectors) * double(all_taps * kernels.lanes), sizeof(float));
    output_table_ = team.own.reserve(double(piece + slide_widths[0]), sizeof(float*));
    spare_ = team.own.reserve(double(channels), sizeof(float));
  }

  std::size_t workspace_bytes() const override { return team.workspace_bytes(); }
  std::size_t prepared_bytes() const override { return team.shared.bytes(); }

  void prepare(const void* w, void* prepared, void* /*workspace*/,
               Stream /*stream*/) const override {
    const Volume filter = correlation.bind({.w = w}).filter;
    correlation.dtype == DType::bf16 ? pack<BFloat16>(filter, prepared)
                                     : pack<float>(filter, prepared);
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    const Parties parties = correlation.bind(tensors);
    team.for_each_task(tasks(), workspace, [&](Index number, void* scratch) {
      const Index part = number % channel_parts;
      const Coordinates place = place_of_piece(results, piece, number / channel_parts);
      const Index first = part * part_vectors * kernels.lanes;
      const Range own{first,
                      part + 1 == channel_parts ? channels - first : part_vectors * kernels.lanes};
      const float* filter = static_cast<const float*>(tensors.w) + first * all_taps;
      for (const PhaseGrid& grid : grids) {
        const auto is_inside = [&](Axis axis) { return place[axis] < grid.results[axis]; };
        if (std::ranges::all_of(spatial_axes, is_inside))
          slide({correlation, grid, parties, 0, tables_.zeros()}, place, own, filter, scratch,
                correlation.has_scale ? static_cast<const float*>(tensors.scale) + first : nullptr);
        filter += grid.taps * kernels.lanes;
      }
    });
  }

  void run_rows(const RowJob& job, void* scratch) const override {
    const PixelLister lister{correlation, grids[0], job.parties, 0, tables_.zeros(), job.rings};
    for (Index row = job.rows.first; row < job.rows.first + job.rows.count; ++row) {
      for (Index first = 0; first < results[x_axis]; first += piece)
        slide(lister, {job.sample, 0, row, first}, {0, channels}, job.filter, scratch);
    }
  }

 private:
  template <class Element>
  void pack(const Volume& filter, void* prepared) const {
    const Index lanes = kernels.lanes;
    const Index stride = filter.stride[group_axis];
    auto* to = packed_.in(prepared).as<float>();
    for (const PhaseGrid& grid : grids) {
      for (Index tap = 0; tap < grid.taps; ++tap, to += lanes) {
        const Element* const from =
            filter.data.as<Element>() + grid.offset_in_filter(correlation, tap);
        for (Index vector = 0; vector < vectors; ++vector) {
          const Index first = std::min(vector * lanes, channels - lanes);
          for (Index lane = 0; lane < lanes; ++lane)
            to[vector * all_taps * lanes + lane] = from[(first + lane) * stride];
        }
      }
    }
  }

  void slide(const PixelLister& lister, const Coordinates& place, Range own, const float* filter,
             void* scratch, const float* scale = nullptr) const {
    const Index count = std::min(piece, lister.grid.results[x_axis] - place[x_axis]);
    const Index width = streams ? stream_width : width_for(count);
    const std::span outputs(output_table_.in(scratch).as<float*>(), round_up(count, width));
    lister.list_outputs(place, outputs.first(count));
    std::ranges::fill(outputs.subspan(count), spare_.in(scratch).as<float>());
    // What the workspace held could be subnormal, and slow.
    if (correlation.epilogue.beta != 0) std::fill_n(spare_.in(scratch).as<float>(), channels, 0.0F);
    const std::optional<Volume>& bias = lister.parties.bias;
    IndirectSlide job{
        tables_.list(lister, place, std::ssize(outputs), scratch),
        width,
        filter,
        {outputs, own.first, own.count, bias ? (bias->data + own.first).as<float>() : nullptr,
         correlation.epilogue}};
    job.output.scale = scale;
    job.output.has_wide_bias = correlation.has_wide_bias;
    if (!streams && channel_parts == 1 && &lister.grid == grids.data())
      tables_.list_next(lister, place, piece, job.input, scratch);
    slide_(job);
    job.output.pixels = outputs.first(count);
    kernels.activate(job.output);
  }

  decltype(IndirectSlideKernels::slide) slide_ =
      streams ? indirect_slide_kernels().stream : indirect_slide_kernels(correlation.dtype).slide;
  SlideTables tables_;
  Ledger::Entry packed_;
  Ledger::Entry output_table_;
  // For the results past the end of a row.
  Ledger::Entry spare_;
};

}  // namespace

PlanEstimate estimate_indirect_slide(const Correlation& correlation, int threads, Form form) {
  const IndirectSlides slides(correlation, threads, form == Form::streaming);
  return {slides.cycles(), 0, [slides] { return std::make_shared<IndirectSlidePlan>(slides); }};
}

}  // namespace faltung::cpu
