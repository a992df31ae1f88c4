// Backward-filter of depthwise layers. A task sums some channels over a slice of the rows' pieces.
// The slices are then added in a fixed order, so the result does not depend on timing.
#include "cpu/algorithms/indirect/slide_tables.hpp"
#include "cpu/tiling/costs.hpp"

namespace faltung::cpu {
namespace {

// After this many additions and the rest of a piece, sums in f32 move into f64.
constexpr Index most_additions = most_chain / 2;
// Fewer would not repay a set of sums.
constexpr Index least_slice_results = 256;

struct SlideGradient {
  SlideGradient(const Correlation& correlation, int threads)
      : correlation(correlation),
        grid(correlation, 0),
        team{threads},
        channels(correlation.shapes.result.size[group_axis]),
        vectors(ceil_div(channels, lanes)),
        piece(round_up(piece_for(grid.results[x_axis], channels), gradient_width)),
        pieces(count_pieces(grid.results, piece)) {
    const Index wanted = threads == 1 ? 1 : 2 * threads;
    const Index results = grid.results[outer_axis] * grid.pixels();
    slices = std::clamp<Index>(results / least_slice_results, 1, std::min(wanted, pieces));
    if (slices > threads) slices -= slices % threads;
    channel_parts = std::min(slices >= threads ? 1 : wanted / slices, channels / lanes);
  }

  Index sum_count() const { return vectors * grid.taps * lanes; }

  double cycles() const {
    const double results = double(grid.results[outer_axis]) * double(grid.pixels());
    return (results * double(vectors) * (0.7 * double(grid.taps) + 3) +
            300 * double(pieces * channel_parts) + double(sum_count() * (2 + slices))) /
           team.threads;
  }

  Correlation correlation;
  PhaseGrid grid;
  Index lanes = indirect_kernels().lanes;
  Team team;
  Index channels;
  Index vectors;
  Index piece;
  Index pieces;
  Index slices = 1;
  Index channel_parts = 1;
};

class SlideGradientPlan final : public Executable, private SlideGradient {
 public:
  explicit SlideGradientPlan(const SlideGradient& sizes)
      : SlideGradient(sizes), tables_(correlation, piece, team.own) {
    totals_ = team.shared.reserve(double(slices) * double(sum_count()), sizeof(double));
    sums_ = team.own.reserve(double(sum_count()), sizeof(float));
    dy_table_ = team.own.reserve(double(piece), sizeof(float*));
    for (Index tap = 0; tap < grid.taps; ++tap)
      tap_offsets_.push_back(grid.offset_in_filter(correlation, tap));
  }

  std::size_t workspace_bytes() const override { return team.workspace_bytes(); }

  void run(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    constexpr Index least_delivered = 2048;
    const Parties parties = correlation.bind(tensors);
    auto* const totals = totals_.in(workspace).as<double>();
    team.for_each_task(slices * channel_parts, workspace, [&](Index number, void* scratch) {
      const Index slice = number / channel_parts;
      // The last part also takes a vector that the channels do not fill.
      Range own = part_of(channels / lanes, channel_parts, number % channel_parts);
      if (own.first + own.count == channels / lanes) own.count = vectors - own.first;
      sum({correlation, grid, parties, 0, tables_.zeros()}, part_of(pieces, slices, slice), own,
          totals + slice * sum_count() + own.first * grid.taps * lanes, scratch);
    });
    const Index parts =
        std::clamp<Index>(sum_count() / least_delivered, 1, std::min<Index>(vectors, team.threads));
    team.for_each_task(parts, workspace, [&](Index number, void* /*scratch*/) {
      deliver(totals, part_of(vectors, parts, number), parties.filter);
    });
  }

 private:
  void sum(const PixelLister& lister, Range own_pieces, Range own_vectors, double* totals,
           void* scratch) const {
    const Index count = own_vectors.count * grid.taps * lanes;
    const Index first = own_vectors.first * lanes;
    const Range own{first, std::min(own_vectors.count * lanes, channels - first)};
    auto* const sums = sums_.in(scratch).as<float>();
    std::fill_n(totals, count, 0.0);
    const Index end = own_pieces.first + own_pieces.count;
    for (Index number = own_pieces.first; number < end;) {
      std::fill_n(sums, count, 0.0F);
      for (Index additions = 0; additions < most_additions && number < end; ++number) {
        const Coordinates place = place_of_piece(grid.results, piece, number);
        const Index results = std::min(piece, grid.results[x_axis] - place[x_axis]);
        const std::span dy(dy_table_.in(scratch).as<float*>(), results);
        lister.list_outputs(place, dy);
        SlideInput input = tables_.list(lister, place, results, scratch);
        if (channel_parts == 1) tables_.list_next(lister, place, piece, input, scratch);
        add_gradient_({input, dy, own, sums});
        additions += results / gradient_width + results % gradient_width;
      }
      for (Index at = 0; at < count; ++at) totals[at] += sums[at];
    }
  }

  void deliver(double* totals, Range own_vectors, const Volume& filter) const {
    const Index per_vector = grid.taps * lanes;
    for (Index vector = own_vectors.first; vector < own_vectors.first + own_vectors.count;
         ++vector) {
      double* const own = totals + vector * per_vector;
      for (Index slice = 1; slice < slices; ++slice) {
        for (Index at = 0; at < per_vector; ++at) own[at] += own[slice * sum_count() + at];
      }
      const Index first = std::min(vector * lanes, channels - lanes);
      for (Index lane = vector * lanes - first; lane < lanes; ++lane) {
        float* const taps = filter.data.as<float>() + (first + lane) * filter.stride[group_axis];
        for (Index tap = 0; tap < grid.taps; ++tap)
          finish(correlation.epilogue, own[tap * lanes + lane], 0, taps[tap_offsets_[tap]]);
      }
    }
  }

  decltype(IndirectSlideKernels::add_gradient) add_gradient_ =
      indirect_slide_kernels().add_gradient;
  SlideTables tables_;
  std::vector<Index> tap_offsets_;
  // For each slice.
  Ledger::Entry totals_;
  Ledger::Entry sums_;
  Ledger::Entry dy_table_;
};

}  // namespace

PlanEstimate estimate_indirect_gradient(const Correlation& correlation, int threads) {
  const SlideGradient sizes(correlation, threads);
  return {sizes.cycles(), double(sizes.sum_count()) * sizeof(float),
          [sizes] { return std::make_shared<SlideGradientPlan>(sizes); }};
}

}  // namespace faltung::cpu
