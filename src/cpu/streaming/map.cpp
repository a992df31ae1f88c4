// An ImageMap, a few rows of a box at a time, which stay in the first cache.
#include <algorithm>
#include <array>

#include "cpu/kernels/finish.hpp"
#include "cpu/kernels/moments.hpp"
#include "cpu/kernels/move.hpp"
#include "cpu/streaming/map_boxes.hpp"
#include "cpu/streaming/streaming.hpp"
#include "problem/checked.hpp"
#include "runtime/threads.hpp"

namespace faltung::cpu {
namespace {

constexpr Index mapped_run = 1024;
constexpr Index least_mapped_for_threads = 1 << 15;

// A task takes up to `columns` turns of a box's first loop, in up to `rows` of its second.
struct TiledBox : MapBox {
  explicit TiledBox(const MapBox& box)
      : MapBox(box),
        columns(std::min(loops[0].count, mapped_run)),
        rows(std::min(loops[1].count, mapped_run / columns)),
        tasks(ceil_div(loops[0].count, columns) * ceil_div(loops[1].count, rows) * loops[2].count *
              loops[3].count * loops[4].count) {}

  Index columns;
  Index rows;
  Index tasks;
};

// A thread's copy of some elements of one tensor, in the compute type.
struct alignas(line_bytes) MappedValues {
  // Zeros, since the last vector reaches past the elements.
  std::array<std::byte, mapped_run * sizeof(double)> bytes{};
  /// Coefficients are often the same as for the task before.
  std::array<Index, 3> holds{-1};
};

class MapPass {
 public:
  explicit MapPass(const ImageMap& map)
      : map_(map),
        real_bytes_(std::max<Index>(Index(size_of(map.x.dtype)), sizeof(float))),
        finish_(finish_kernel(map.x.dtype)) {
    for (const MapBox& box : boxes_of(map)) boxes_.emplace_back(box);
    types_.fill(map.x.dtype);
    types_[map_scale] = map.scale.value_or(map.x).dtype;
    types_[map_shift] = map.shift.value_or(map.x).dtype;
    std::ranges::transform(types_, moves_.begin(),
                           [&](DType type) { return move_kernels(type, map.x.dtype); });
  }

  void operator()(Addresses all, void* /*workspace*/, Stream /*stream*/) const {
    const MapAddresses addresses(map_, all);
    const auto run_share = [&] {
      Scratch scratch;
      for (const TiledBox& box : boxes_) {
        scratch.scales.holds = scratch.shifts.holds = {-1};
#pragma omp for schedule(static) nowait
        for (Index task = 0; task < box.tasks; ++task) run_task(box, task, addresses, scratch);
      }
    };
    const bool is_large = map_.y.element_count() >= least_mapped_for_threads;
#pragma omp parallel num_threads(team_size()) if (is_large)
    run_share();
  }

 private:
  struct Scratch {
    MappedValues values;
    MappedValues scales;
    MappedValues shifts;
    /// In the place of a norm's means.
    MappedValues zeros;
    MappedValues addend;
  };

  void run_task(const TiledBox& box, Index task, const MapAddresses& addresses,
                Scratch& scratch) const {
    MapOffsets offsets = box.origins;
    std::array<Index, 2> counts{box.columns, box.rows};
    for (std::size_t at = 0; at < box.loops.size(); ++at) {
      const MapLoop& loop = box.loops[at];
      if (loop.count == 1) break;
      const Index step = at < 2 ? counts[at] : 1;
      const Index turns = ceil_div(loop.count, step);
      const Index first = std::exchange(task, task / turns) % turns * step;
      if (at < 2) counts[at] = std::min(step, loop.count - first);
      for (std::size_t one = 0; one < offsets.size(); ++one)
        offsets[one] += first * loop.steps[one];
    }
    const Index count = counts[0] * counts[1];
    const auto own = [&](MappedValues& values) {
      return Pointer{values.bytes.data(), real_bytes_};
    };
    const auto place = [&](int tensor, const void* data) {
      return Pointer{static_cast<std::byte*>(const_cast<void*>(data)),
                     Index(size_of(types_[tensor]))} +
             offsets[tensor];
    };
    const auto slab_of = [&](int tensor) -> Slab {
      const Index along = box.loops[0].steps[tensor];
      const Index across = box.loops[1].steps[tensor];
      if (across == along * counts[0]) return {Loop{}, Loop{}, {count, along, 1}};
      return {Loop{}, {counts[1], across, counts[0]}, {counts[0], along, 1}};
    };
    const auto load = [&](int tensor, const void* data, MappedValues& values) {
      moves_[tensor].load(place(tensor, data), own(values), slab_of(tensor));
    };
    const auto load_coefficients = [&](int tensor, const void* data, MappedValues& values) {
      const std::array wanted{counts[0], counts[1], offsets[tensor]};
      if (data != nullptr && std::exchange(values.holds, wanted) != wanted)
        load(tensor, data, values);
    };
    load(map_source, box.is_second ? addresses.x2 : addresses.x, scratch.values);
    load_coefficients(map_scale, addresses.scale, scratch.scales);
    load_coefficients(map_shift, addresses.shift, scratch.shifts);
    const Pointer values = own(scratch.values);
    if (map_.scale) {
      kernels_.normalize(values.as<float>(), own(scratch.zeros).as<float>(),
                         own(scratch.scales).as<float>(), own(scratch.shifts).as<float>(), count);
    }
    Finishing job{values, {}, map_.shift && !map_.scale ? own(scratch.shifts) : Pointer(), {}};
    const auto finish = [&] {
      finish_(job, {Loop{}, Loop{}, {count, job.bias.address == nullptr ? 0 : 1, 1}});
      job = {values, {}, {}, {}};
    };
    for (std::size_t at = 0; at < map_.addends.size(); ++at) {
      if (at > 0) finish();
      load(map_addends + int(at), addresses.addends[at], scratch.addend);
      job.old = own(scratch.addend);
      job.epilogue.beta = map_.addends[at].factor;
    }
    job.epilogue.activation = map_.prologue.activation;
    job.epilogue.slope = map_.prologue.slope;
    if (job.old.address != nullptr || job.bias.address != nullptr ||
        job.epilogue.activation != Activation::none) {
      finish();
    }
    Slab stored = slab_of(map_result);
    for (Loop& loop : stored) std::swap(loop.from, loop.to);
    moves_[map_result].store(values, place(map_result, addresses.y), stored);
  }

  ImageMap map_;
  Index real_bytes_;
  std::vector<TiledBox> boxes_;
  std::array<DType, MapOffsets().size()> types_{};
  std::array<MoveKernels, MapOffsets().size()> moves_{};
  MomentKernels kernels_ = moment_kernels();
  FinishKernel finish_;
};

}  // namespace

StreamingPass plan_pass(const ImageMap& map) { return {0, MapPass(map)}; }

}  // namespace faltung::cpu
