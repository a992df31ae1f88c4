// Forward and backward-data by a transform. A task transforms its tiles, multiplies each point's
// matrices, and transforms a strip of result channels back as soon as it is complete. The weak
// pixels that its guard finds are then summed plainly, or the whole call is, if that is quicker.
#include <atomic>
#include <cstring>

#include "cpu/algorithms/transformed/fallback.hpp"
#include "cpu/algorithms/transformed/point_products.hpp"
#include "cpu/algorithms/transformed/sweep_repair.hpp"
#include "cpu/tiling/blocking.hpp"
#include "cpu/tiling/costs.hpp"
#include "problem/layout.hpp"

namespace faltung::cpu {
namespace {

// Of weak pixels, so that the workspace does not grow with the batch.
constexpr Index most_flags = 1 << 21;

// Blocks have tiles on the x axis.
struct TransformedSweep : Tiler {
  TransformedSweep(const TransformRecipe& recipe, bool shares_filter)
      : Tiler(recipe),
        shares_filter(shares_filter),
        goes_by_points(shares_filter && tools.real_bytes == sizeof(float) &&
                       tools.lanes == Lanes::channels),
        channels(correlation.shapes.image.size[channel_axis]),
        depth_taps(correlation.shapes.filter.size[z_axis]),
        strip(tools.strip_for(correlation.shapes.result.size[channel_axis])) {
    const double per_channel = bytes_of(double(strip * tools.bundle()));
    const Index grain = tools.channels_per_vector();
    auto wanted = std::max(grain, static_cast<Index>(2 * tools.cache_bytes / per_channel));
    if (goes_by_points) wanted = std::min(wanted, most_chain);
    stage = std::min(channels, round_up(ceil_div(channels, ceil_div(channels, wanted)), grain));

    Coordinates size = tools.in_vectors(correlation.shapes.result.size, channel_axis);
    size = {1, 1, 1, tile_count(), size[group_axis] / tools.bundle(), size[channel_axis]};
    BlockingLimits limits{.bytes = shares_filter ? (goes_by_points ? 6 : 4) * tools.cache_bytes
                                                 : 2 * tools.spectrum_bytes(),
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
  double sum_elements(const Coordinates& block) const {
    const Index count = ceil_div(block[channel_axis], strip);
    if (goes_by_points)
      return Spectrum::most_elements(double(block[x_axis]), double(count * strip));
    // With one stage, each strip is done before the next begins.
    return double(stages() == 1 ? 1 : count) * strip_elements(block[x_axis]);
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
    // By points it is asked for ahead, and so costs little beside the multiplies.
    const double streaming =
        (goes_by_points ? 1 : 2) * cycles_to_stream(bytes_of(strip_elements(stage)));
    const double filter = shares_filter ? streaming : cycles_for_filter_strip();
    // With the guard's norms of its pixels.
    const double image = (goes_by_points ? 2 : 1) * cycles_for_image(tiles, stage);
    const double per_strip =
        double(transform.points) * cycles_to_multiply(double(tiles), columns, double(stage)) +
        filter;
    const double strip_count = double(block[channel_axis]) / double(strip);
    return {double(stages()) * (image + strip_count * per_strip) +
                strip_count * cycles_for_result(tiles, strip),
            bytes_of(image_elements(tiles) + sum_elements(block))};
  }

  bool shares_filter;
  // Else it goes strip by strip.
  bool goes_by_points;
  Index channels;
  Index depth_taps;
  Index strip;
  // The image's channels in one spectrum.
  Index stage = 0;
  Blocking blocks{};
};

class TransformedSweepPlan final : public Executable, private TransformedSweep {
 public:
  explicit TransformedSweepPlan(const TransformedSweep& sweep)
      : TransformedSweep(sweep),
        sizes_{blocks.block[x_axis],
               ceil_div(blocks.block[channel_axis], strip),
               stage,
               strip,
               channels,
               depth_taps},
        team_{threads},
        repair_team_{threads},
        guard_((is_narrow(correlation, tools.lanes) ? make_result_guard : make_norm_guard)(
            *this, sizes_, team_.own)),
        repair_(*this, sizes_, repair_team_.own),
        point_products_(transform.points, stage, strip, sizes_.tiles, team_.own),
        plain_(problem, tools.cache_bytes) {
    const Index tiles = sizes_.tiles;
    const auto points = static_cast<double>(transform.points);
    Ledger& own = team_.own;
    Ledger& shared = team_.shared;
    reserve(own, tiles, std::max(stage, goes_by_points ? sizes_.strips * strip : strip));
    image_ = own.reserve(points * image_elements(tiles), tools.real_bytes);
    sums_ = own.reserve(points * sum_elements(blocks.block), tools.real_bytes);
    taps_ = own.reserve(tile_elements(window_of({}).count, filter_arrangement(tools.lanes)),
                        tools.real_bytes);
    const auto norms = static_cast<double>(guard_->filter_norm_count());
    if (shares_filter) {
      const double in_point =
          goes_by_points ? Spectrum::most_elements(1, double(strips()) * double(stage * strip))
                         : double(strips()) * strip_elements(stage);
      filter_ = shared.reserve(points * in_point * double(blocks.size[group_axis] * stages()),
                               tools.real_bytes);
      filter_norms_ = shared.reserve(norms * double(filter_strips()), tools.real_bytes);
      spectra_bytes_ = shared.bytes();
    } else {
      filter_ = own.reserve(points * strip_elements(stage), tools.real_bytes);
      filter_norms_ = own.reserve(norms * double(stages() * sizes_.strips), tools.real_bytes);
    }
    row_table_ = own.reserve_table(double(tiles));
    column_table_ = own.reserve_table(double(strip));
    step_table_ = own.reserve_table(double(stage));
    wave_ =
        std::min(blocks.tasks(), std::max<Index>(Index{16} * threads, most_flags / task_pixels()));
    weak_ = shared.reserve(double(wave_) * double(task_pixels()), 1);
    if (correlation.epilogue.beta != 0) {
      old_ = shared.reserve(
          tile_elements(correlation.shapes.result.size, image_arrangement(tools.lanes)),
          Index(size_of(correlation.dtype)));
    }
    repair_team_.shared = shared;
  }

  std::size_t workspace_bytes() const override {
    return std::max(
        {team_.workspace_bytes(), repair_team_.workspace_bytes(), plain_.plan->workspace_bytes()});
  }

  void run(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    if (sums_integers(tensors, workspace)) return;
    transform_filter(tensors.w, workspace, workspace);
    convolve(tensors, workspace, workspace);
  }

  // Plain sums need the filter as it is, so a copy follows the spectra.
  std::size_t prepared_bytes() const override {
    return shares_filter ? checked_add(filter_origin(), filter_reach().end) : 0;
  }

  void prepare(const void* w, void* prepared, void* workspace, Stream /*stream*/) const override {
    transform_filter(w, prepared, workspace);
    const auto [begin, end] = filter_reach();
    std::memcpy(static_cast<std::byte*>(prepared) + filter_origin() + begin,
                static_cast<const std::byte*>(w) + begin, end - begin);
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    Tensors plain = tensors;
    if (shares_filter) plain.w = static_cast<const std::byte*>(tensors.w) + filter_origin();
    if (!sums_integers(plain, workspace)) convolve(plain, const_cast<void*>(tensors.w), workspace);
  }

 private:
  // A part of the filter that is multiplied at once.
  struct Strip {
    Index bundle = 0;
    Index stage = 0;
    Index number = 0;
  };

  Index filter_strips() const { return blocks.size[group_axis] * stages() * strips(); }
  Index place_of(const Strip& one) const {
    return (one.bundle * stages() + one.stage) * strips() + one.number;
  }
  Index task_pixels() const { return sizes_.tiles * transform.results[0] * transform.results[1]; }

  // In bytes.
  Reach filter_reach() const {
    const auto size = static_cast<Index>(size_of(correlation.dtype));
    const Reach reach = reach_of(problem.w());
    return {reach.begin * size, reach.end * size};
  }
  Index filter_origin() const {
    return spectra_bytes_ + round_up<Index>(-filter_reach().begin, line_bytes);
  }

  Window window_of(const Strip& one) const {
    return filter_window(sizes_.inputs_of({.bundle = one.bundle}, one.stage),
                         one.stage % depth_taps, {one.number * strip, strip});
  }

  Batch results_of_task(Index number) const {
    const Window block = blocks.window(number);
    return {block.first[x_axis], block.count[x_axis], block.first[group_axis],
            block.first[channel_axis], block.count[channel_axis]};
  }

  // One of several spectra of a strip's width that follow each other.
  Spectrum strip_spectrum(Pointer room, Index rows, Index number) const {
    Spectrum spectrum(room, rows, row_elements(strip));
    spectrum.data = room + number * transform.points * spectrum.point_stride;
    return spectrum;
  }

  Spectrum shared_spectrum(void* spectra, const Strip& one) const {
    if (!goes_by_points) return strip_spectrum(filter_.in(spectra), stage, place_of(one));
    Spectrum spectrum(filter_.in(spectra), 1, strips() * stage * strip);
    spectrum.row_stride = strip;
    spectrum.data = spectrum.data + ((one.bundle * stages() + one.stage) * transform.points *
                                         spectrum.point_stride +
                                     one.number * stage * strip);
    return spectrum;
  }

  void transform_strip(const Volume& filter, const Strip& one, const Spectrum& spectrum,
                       Pointer norms, void* scratch) const {
    const Volume taps = tools.packer.load(filter, window_of(one), filter_arrangement(tools.lanes),
                                          taps_.in(scratch));
    guard_->measure_filter(taps, norms, scratch);
    transform_taps(transform.kernels.filter, taps, spectrum, scratch);
  }

  void transform_filter(const void* w, void* spectra, void* workspace) const {
    if (!shares_filter) return;
    const Volume filter = correlation.bind({.w = w}).filter;
    team_.for_each_task(filter_strips(), workspace, [&](Index number, void* scratch) {
      const Strip one{number / strips() / stages(), number / strips() % stages(),
                      number % strips()};
      transform_strip(filter, one, shared_spectrum(spectra, one),
                      filter_norms_.in(spectra) + number * guard_->filter_norm_count(), scratch);
    });
  }

  bool sums_integers(const Tensors& tensors, void* workspace) const {
    const Parties parties = correlation.bind(tensors);
    if (!may_hold_only_integers(parties.image, parties.filter, correlation.dtype)) return false;
    plain_.plan->run(tensors, workspace, {});
    return true;
  }

  void convolve(const Tensors& tensors, void* spectra, void* workspace) const {
    const Parties parties = correlation.bind(tensors);
    Destination destination{parties.result, parties.bias, correlation.epilogue};
    if (old_) {
      destination.old =
          make_tile(old_->in(workspace), parties.result.size, image_arrangement(tools.lanes));
    }
    const auto weak_of = [&](Index place) {
      return weak_.in(workspace).as<std::uint8_t>() + place * task_pixels();
    };
    // In whole cycles, so that the total does not depend on the order of the tasks.
    std::atomic<Index> repairs = 0;
    for (Index first = 0; first < blocks.tasks(); first += wave_) {
      const Index count = std::min(wave_, blocks.tasks() - first);
      const Index earlier = repairs;
      const double plain = plain_.cycles * double(first + count) / double(blocks.tasks());
      // With a beta, a plain sum could not find the old outputs any more.
      const auto starts_over = [&] { return !old_ && double(repairs) > plain; };
      team_.for_each_task(count, workspace, [&](Index place, void* scratch) {
        if (starts_over()) return;
        const Batch results = results_of_task(first + place);
        run_task(parties, destination, results, spectra, weak_of(place), scratch);
        repairs += static_cast<Index>(std::ceil(repair_.cycles(results, weak_of(place))));
      });
      if (starts_over()) return plain_.plan->run(tensors, workspace, {});
      if (repairs == earlier) continue;
      repair_team_.for_each_task(count, workspace, [&](Index place, void* scratch) {
        const Batch results = results_of_task(first + place);
        if (repair_.cycles(results, weak_of(place)) > 0)
          repair_.run(parties, destination, results, weak_of(place), scratch);
      });
    }
  }

  void run_task(const Parties& parties, const Destination& destination, const Batch& results,
                void* spectra, std::uint8_t* weak, void* scratch) const {
    const Index count = guard_->filter_norm_count();
    GuardedTask task{parties.image,         results, filter_norms_.in(scratch),
                     sizes_.strips * count, weak,    scratch};
    if (shares_filter) {
      task.filter_norms = filter_norms_.in(spectra) +
                          place_of({results.bundle, 0, results.first_channel / strip}) * count;
      task.stage_stride = strips() * count;
    }
    std::fill_n(weak, task_pixels(), 0);
    for (Index one = 0; one < stages(); ++one) add_stage(parties, destination, task, one, spectra);
    guard_->screen_task(task);
  }

  void add_stage(const Parties& parties, const Destination& destination, const GuardedTask& task,
                 Index stage_number, void* spectra) const {
    void* const scratch = task.scratch;
    const Index tiles = task.results.tiles;
    const Spectrum image(image_.in(scratch), tiles, row_elements(stage));
    const Batch inputs = sizes_.inputs_of(task.results, stage_number);
    const auto measure = [&](const Volume& tile, Index row) {
      guard_->measure_image(task, stage_number, tile, row);
    };
    transform_image(parties.image, inputs, stage_number % depth_taps, image, std::cref(measure),
                    scratch);
    if (goes_by_points) {
      add_points(destination, task, stage_number, image, spectra);
    } else {
      add_strips(parties, destination, task, stage_number, image, spectra);
    }
  }

  void add_points(const Destination& destination, const GuardedTask& task, Index stage_number,
                  const Spectrum& image, void* spectra) const {
    const Batch& results = task.results;
    const Index count = ceil_div(results.channels, strip);
    const Spectrum sums(sums_.in(task.scratch), results.tiles, count * strip);
    point_products_.run(
        {image,
         shared_spectrum(spectra, {results.bundle, stage_number, results.first_channel / strip}),
         sums, results.tiles, sizes_.inputs_of(results, stage_number).channels, count,
         stage_number > 0},
        task.scratch);
    // The guard of such wide groups needs no sums.
    if (stage_number + 1 == stages())
      deliver_result(sums, results, destination, [](const Volume&, Index) {}, task.scratch);
  }

  void add_strips(const Parties& parties, const Destination& destination, const GuardedTask& task,
                  Index stage_number, const Spectrum& image, void* spectra) const {
    void* const scratch = task.scratch;
    const Index tiles = task.results.tiles;
    const Batch inputs = sizes_.inputs_of(task.results, stage_number);
    for (Index number = 0; number * strip < task.results.channels; ++number) {
      Batch results = task.results;
      results.first_channel += number * strip;
      results.channels = std::min(strip, results.channels - number * strip);
      const Strip one{results.bundle, stage_number, results.first_channel / strip};
      const Spectrum filter = shares_filter ? shared_spectrum(spectra, one)
                                            : strip_spectrum(filter_.in(scratch), stage, 0);
      if (!shares_filter) {
        const Index place = stage_number * task.stage_stride + number * guard_->filter_norm_count();
        transform_strip(parties.filter, one, filter, task.filter_norms + place, scratch);
      }
      const Spectrum sums = strip_spectrum(sums_.in(scratch), tiles, stages() == 1 ? 0 : number);
      // Where the filter comes from main memory, each point asks the cache for that of the next.
      const bool streams = double(spectra_bytes_) > 4 * tools.cache_bytes;
      const Index point_bytes = filter.point_stride * tools.real_bytes;
      tools.multiply(
          {image.data,
           filter.data,
           sums.data,
           list_offsets(row_table_.in(scratch).as<Offsets>(),
                        {{tiles, image.row_stride, sums.row_stride}}),
           list_offsets(
               column_table_.in(scratch).as<Offsets>(),
               {{results.channels / tools.channels_per_vector(), tools.vector(), tools.vector()}}),
           list_offsets(step_table_.in(scratch).as<Offsets>(),
                        {{inputs.channels, tools.bundle(), filter.row_stride}}),
           stage_number > 0,
           {transform.points, image.point_stride, filter.point_stride, sums.point_stride},
           streams ? NextBytes{reinterpret_cast<std::uintptr_t>(filter.data.address) + point_bytes,
                               transform.points * point_bytes}
                   : NextBytes{}});
      if (stage_number + 1 < stages()) continue;
      const auto screen = [&](const Volume& tile, Index row) {
        guard_->screen_sums(task, number, tile, row);
      };
      deliver_result(sums, results, destination, std::cref(screen), scratch);
    }
  }

  SweepSizes sizes_;
  Team team_;
  // It runs after the other, in the same memory.
  Team repair_team_;
  std::unique_ptr<const SweepGuard> guard_;
  SweepRepair repair_;
  PointProducts point_products_;
  Fallback plain_;
  Index spectra_bytes_ = 0;
  // The tasks that run before their repair.
  Index wave_ = 0;
  Ledger::Entry image_;
  Ledger::Entry sums_;
  Ledger::Entry taps_;
  Ledger::Entry filter_;
  Ledger::Entry filter_norms_;
  Ledger::Entry row_table_;
  Ledger::Entry column_table_;
  Ledger::Entry step_table_;
  Ledger::Entry weak_;
  // With a beta, the outputs as they were, for the repair.
  std::optional<Ledger::Entry> old_;
};

}  // namespace

PlanEstimate estimate_transformed_sweep(const TransformRecipe& recipe, bool shares_filter) {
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
