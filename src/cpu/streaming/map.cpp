// An ImageMap, a few rows of a box at a time.
#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/kernels/move.hpp"
#include "cpu/kernels/streams.hpp"
#include "cpu/streaming/map_boxes.hpp"
#include "cpu/streaming/streaming.hpp"
#include "problem/checked.hpp"
#include "runtime/threads.hpp"

namespace faltung::cpu {
namespace {

constexpr Index mapped_run = 1024;
// Boxes interleave in y and may share their sources, so all take turns on this many elements of it.
constexpr Index mapped_round = 1 << 15;
constexpr Index least_mapped_for_threads = 1 << 15;
// Such a result would leave the caches before it is read.
constexpr Index least_uncached_bytes = Index{64} << 20;

struct MapTile {
  MapOffsets offsets;
  /// Of the box's first two loops.
  std::array<Index, 2> counts;
};

// A task takes up to `columns` turns of a box's first loop, in up to `rows` of its second.
struct TiledBox : MapBox {
  explicit TiledBox(const MapBox& box)
      : MapBox(box),
        columns(std::min(loops[0].count, mapped_run)),
        rows(std::min(loops[1].count, mapped_run / columns)),
        tasks(ceil_div(loops[0].count, columns) * ceil_div(loops[1].count, rows) * loops[2].count *
              loops[3].count * loops[4].count) {}

  MapTile tile_of(Index task) const {
    MapTile tile{origins, {columns, rows}};
    for (std::size_t at = 0; at < loops.size() && loops[at].count > 1; ++at) {
      const MapLoop& loop = loops[at];
      const Index step = at < 2 ? tile.counts[at] : 1;
      const Index turns = ceil_div(loop.count, step);
      const Index first = std::exchange(task, task / turns) % turns * step;
      if (at < 2) tile.counts[at] = std::min(step, loop.count - first);
      for (std::size_t one = 0; one < origins.size(); ++one)
        tile.offsets[one] += first * loop.steps[one];
    }
    return tile;
  }

  bool has_long_rows(int tensor) const { return loops[0].steps[tensor] == 1 && columns >= 16; }

  Index first_task(Index round, Index rounds) const {
    return Index(double(round) / double(rounds) * double(tasks));
  }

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
        only_copies_(!map.scale && !map.shift && map.addends.empty() &&
                     map.prologue.activation == Activation::none),
        skips_cache_(map.y.element_count() >= least_uncached_bytes / Index(size_of(map.y.dtype))) {
    for (const MapBox& box : boxes_of(map)) boxes_.emplace_back(box);
    types_.fill(map.x.dtype);
    types_[map_scale] = map.scale.value_or(map.x).dtype;
    types_[map_shift] = map.shift.value_or(map.x).dtype;
    std::ranges::transform(types_, moves_.begin(),
                           [&](DType type) { return move_kernels(type, map.x.dtype); });
  }

  void operator()(Addresses all, void* /*workspace*/, Stream /*stream*/) const {
    const MapAddresses addresses(map_, all);
    const Index elements = map_.y.element_count();
    const int threads = elements >= least_mapped_for_threads ? team_size() : 1;
    const Index rounds = round_up<Index>(ceil_div(elements, mapped_round), threads);
#pragma omp parallel num_threads(threads) if (threads > 1)
    {
      Scratch scratch;
#pragma omp for schedule(static) nowait
      for (Index round = 0; round < rounds; ++round) {
        for (const TiledBox& box : boxes_) {
          scratch.scales.holds = scratch.shifts.holds = {-1};
          const Index end = box.first_task(round + 1, rounds);
          for (Index task = box.first_task(round, rounds); task < end; ++task)
            run_task(box, task, addresses, scratch);
        }
      }
      if (skips_cache_) kernels_.end_writes();
    }
  }

 private:
  struct Scratch {
    MappedValues values;
    MappedValues scales;
    MappedValues shifts;
    std::array<MappedValues, ImageMap::most_addends> addends;
  };

  Pointer row_of(const MapBox& box, const MapTile& tile, int tensor, const void* data,
                 Index row) const {
    return Pointer{static_cast<std::byte*>(const_cast<void*>(data)),
                   Index(size_of(types_[tensor]))} +
           (tile.offsets[tensor] + row * box.loops[1].steps[tensor]);
  }

  void run_task(const TiledBox& box, Index task, const MapAddresses& addresses,
                Scratch& scratch) const {
    const MapTile tile = box.tile_of(task);
    const void* const source = box.is_second ? addresses.x2 : addresses.x;
    if (!only_copies_ || !box.has_long_rows(map_source) || !box.has_long_rows(map_result))
      return compute(box, tile, source, addresses, scratch);
    const Index bytes = tile.counts[0] * Index(size_of(map_.x.dtype));
    for (Index row = 0; row < tile.counts[1]; ++row) {
      const std::byte* const from = row_of(box, tile, map_source, source, row).address;
      std::byte* const to = row_of(box, tile, map_result, addresses.y, row).address;
      if (skips_cache_ && (reinterpret_cast<std::uintptr_t>(to) | bytes) % line_bytes == 0) {
        kernels_.write_lines(from, to, bytes);
      } else {
        std::memmove(to, from, bytes);
      }
    }
  }

  void compute(const TiledBox& box, const MapTile& tile, const void* source,
               const MapAddresses& addresses, Scratch& scratch) const {
    const Index columns = tile.counts[0];
    const Index rows = tile.counts[1];
    const Index count = columns * rows;
    const auto own = [&](MappedValues& values) {
      return Pointer{values.bytes.data(), real_bytes_};
    };
    const auto place = [&](int tensor, const void* data) {
      return row_of(box, tile, tensor, data, 0);
    };
    const auto slab_of = [&](int tensor) -> Slab {
      const Index along = box.loops[0].steps[tensor];
      const Index across = box.loops[1].steps[tensor];
      if (rows == 1 || across == along * columns) return {Loop{}, Loop{}, {count, along, 1}};
      return {Loop{}, {rows, across, columns}, {columns, along, 1}};
    };
    const auto copies = [&](int tensor, const void* data) {
      const Loop along = slab_of(tensor)[2];
      return along.count < count || along.from != 1 || !needs_no_copy(place(tensor, data), count);
    };
    const auto image = [&](int tensor, const void* data, MappedValues& values) {
      if (!copies(tensor, data)) return place(tensor, data);
      moves_[tensor].load(place(tensor, data), own(values), slab_of(tensor));
      return own(values);
    };
    const auto coefficients = [&](int tensor, const void* data, MappedValues& values) {
      if (data == nullptr) return Pointer();
      const std::array wanted{columns, rows, tile.offsets[tensor]};
      if (std::exchange(values.holds, wanted) != wanted)
        moves_[tensor].load(place(tensor, data), own(values), slab_of(tensor));
      return own(values);
    };
    const bool stores = copies(map_result, addresses.y);
    ValueMap job{.x = image(map_source, source, scratch.values),
                 .y = stores ? own(scratch.values) : place(map_result, addresses.y),
                 .function = {.activation = map_.prologue.activation, .slope = map_.prologue.slope},
                 .scales = coefficients(map_scale, addresses.scale, scratch.scales),
                 .shifts = coefficients(map_shift, addresses.shift, scratch.shifts)};
    for (std::size_t at = 0; at < map_.addends.size(); ++at) {
      job.addends.at(at) =
          image(map_addends + int(at), addresses.addends[at], scratch.addends.at(at));
      job.factors.at(at) = map_.addends[at].factor;
    }
    if (!only_copies_) kernels_.map(job, count);
    if (only_copies_ || stores) {
      Slab stored = slab_of(map_result);
      for (Loop& loop : stored) std::swap(loop.from, loop.to);
      moves_[map_result].store(only_copies_ ? job.x : job.y, place(map_result, addresses.y),
                               stored);
    }
  }

  ImageMap map_;
  Index real_bytes_;
  bool only_copies_;
  bool skips_cache_;
  std::vector<TiledBox> boxes_;
  std::array<DType, MapOffsets().size()> types_{};
  std::array<MoveKernels, MapOffsets().size()> moves_{};
  StreamKernels kernels_ = stream_kernels();
};

}  // namespace

StreamingPass plan_pass(const ImageMap& map) { return {0, MapPass(map)}; }

}  // namespace faltung::cpu
