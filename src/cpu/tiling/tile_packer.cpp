#include "cpu/tiling/tile_packer.hpp"

#include <algorithm>
#include <cstdlib>

#include "problem/checked.hpp"

namespace faltung::cpu {
namespace {

// Loops over all axes of two arrays, reordered and merged to suit a kernel.
class Nest {
 public:
  // `order_by` is the side that is walked as it lies in memory.
  Nest(const Coordinates& count, const Coordinates& from, const Coordinates& to,
       Index Loop::* order_by) {
    for (int axis = 0; axis < axis_count; ++axis) {
      Loop loop{count[axis], from[axis], to[axis]};
      is_empty_ |= loop.count <= 0;
      if (loop.count <= 1) continue;
      if (loop.*order_by < 0) {
        start_ = {start_.from + (loop.count - 1) * loop.from,
                  start_.to + (loop.count - 1) * loop.to};
        loop = {loop.count, -loop.from, -loop.to};
      }
      int place = used_++;
      for (; place > 0 && loops_[place - 1].*order_by > loop.*order_by; --place) {
        loops_[place] = loops_[place - 1];
      }
      loops_[place] = loop;
    }
    merge();
    if (promote(0, &Loop::to) && loops_[0].from != 1) promote(1, &Loop::from);
  }

  template <class Visit>
  void for_each_slab(const Visit& visit) const {
    if (is_empty_) return;
    const Slab slab{loops_[2], loops_[1], loops_[0]};
    const Loop& outer = loops_[5];
    const Loop& middle = loops_[4];
    const Loop& inner = loops_[3];
    for (Index i = 0; i < outer.count; ++i) {
      for (Index j = 0; j < middle.count; ++j) {
        for (Index k = 0; k < inner.count; ++k) {
          visit(Offsets{start_.from + i * outer.from + j * middle.from + k * inner.from,
                        start_.to + i * outer.to + j * middle.to + k * inner.to},
                slab);
        }
      }
    }
  }

  void run(MoveKernel kernel, Pointer from, Pointer to) const {
    for_each_slab([&](Offsets at, const Slab& slab) { kernel(from + at.from, to + at.to, slab); });
  }

 private:
  void merge() {
    int kept = 0;
    for (int place = 1; place < used_; ++place) {
      Loop& last = loops_[kept];
      const Loop next = std::exchange(loops_[place], {});
      if (next.from == last.from * last.count && next.to == last.to * last.count) {
        last.count *= next.count;
      } else {
        loops_[++kept] = next;
      }
    }
  }

  // Moves a loop with unit stride on that side to `place`, if there is one at or after it.
  bool promote(int place, Index Loop::* side) {
    auto* const first = loops_.begin() + place;
    auto* const found = std::ranges::find(first, loops_.end(), 1, side);
    if (found != loops_.end()) std::rotate(first, found, found + 1);
    return found != loops_.end();
  }

  // The innermost first.
  std::array<Loop, axis_count> loops_;
  int used_ = 0;
  Offsets start_{0, 0};
  bool is_empty_ = false;
};

// The part of a window that lies inside its tensor.
struct Overlap {
  Coordinates skipped{};
  Volume inside;

  Overlap(const Volume& tensor, const Window& window) : inside(tensor) {
    for (int axis = 0; axis < axis_count; ++axis) {
      const Index first = window.first[axis];
      const Index count = window.count[axis];
      const Index size = tensor.size[axis];
      const Index step = window.step[axis];
      Index begin = -first;
      Index end = size - first;
      if (step != 1) {
        begin = ceil_div(step > 0 ? -first : first - size + 1, std::abs(step));
        end = ceil_div(step > 0 ? size - first : first + 1, std::abs(step));
      }
      skipped[axis] = std::clamp<Index>(begin, 0, count);
      inside.size[axis] = std::clamp(end, skipped[axis], count) - skipped[axis];
      if (inside.size[axis] == 0) continue;
      inside.data = inside.data + (first + skipped[axis] * step) * tensor.stride[axis];
      if (inside.size[axis] > 1) inside.stride[axis] *= step;
    }
  }

  Pointer start_in(const Volume& tile) const {
    Pointer start = tile.data;
    for (int axis = 0; axis < axis_count; ++axis) start = start + skipped[axis] * tile.stride[axis];
    return start;
  }
};

}  // namespace

TilePacker::TilePacker(DType dtype, DType arithmetic)
    : converts_(size_of(dtype) < std::max(sizeof(float), size_of(arithmetic))),
      moves_(move_kernels(dtype, arithmetic)),
      finish_(finish_kernel(arithmetic)) {}

Volume TilePacker::load(const Volume& tensor, const Window& window, const Arrangement& arrangement,
                        Pointer room) const {
  const Volume tile = make_tile(room, window.count, arrangement);
  load(tensor, window, tile);
  return tile;
}

void TilePacker::load(const Volume& tensor, const Window& window, const Volume& tile) const {
  const Overlap overlap(tensor, window);
  Coordinates left = window.count;
  Pointer corner = tile.data;
  for (int axis = 0; axis < axis_count; ++axis) {
    const auto clear = [&](Index first, Index count) {
      if (count == 0) return;
      left[axis] = count;
      const Pointer start = corner + first * tile.stride[axis];
      Nest(left, tile.stride, tile.stride, &Loop::to).run(moves_.clear, start, start);
    };
    const Index end = overlap.skipped[axis] + overlap.inside.size[axis];
    clear(0, overlap.skipped[axis]);
    clear(end, window.count[axis] - end);
    left[axis] = overlap.inside.size[axis];
    corner = corner + overlap.skipped[axis] * tile.stride[axis];
  }
  Nest(left, overlap.inside.stride, tile.stride, &Loop::from)
      .run(moves_.load, overlap.inside.data, corner);
}

Volume TilePacker::fetch(const Volume& tensor, const Window& window, const Arrangement& arrangement,
                         Pointer room) const {
  if (auto own = in_place(tensor, window, arrangement.order.back())) return *own;
  return load(tensor, window, arrangement, room);
}

std::optional<Volume> TilePacker::in_place(const Volume& tensor, const Window& window,
                                           Axis fastest) const {
  if (converts_ || tensor.stride[fastest] != 1 || window.step[fastest] != 1) return std::nullopt;
  const Overlap overlap(tensor, window);
  return overlap.inside.size == window.count ? std::optional(overlap.inside) : std::nullopt;
}

Volume TilePacker::place_for_sums(const Destination& destination, const Window& window,
                                  const Arrangement& arrangement, Pointer room) const {
  if (destination.epilogue.beta == 0) {
    if (auto own = in_place(destination.tensor, window, arrangement.order.back())) return *own;
  }
  return make_tile(room, window.count, arrangement);
}

void TilePacker::deliver(const Volume& sums, const Arrangement& arrangement,
                         const Destination& destination, const Window& window, Pointer room) const {
  if (!destination.is_plain()) finish(sums, arrangement, destination, window, room);
  const Overlap overlap(destination.tensor, window);
  if (overlap.inside.data.address == sums.data.address) return;
  Nest(overlap.inside.size, sums.stride, overlap.inside.stride, &Loop::to)
      .run(moves_.store, overlap.start_in(sums), overlap.inside.data);
}

void TilePacker::add(Pointer terms, const Volume& sums) const {
  Nest(sums.size, sums.stride, sums.stride, &Loop::to).run(moves_.add, terms, sums.data);
}

void TilePacker::finish(const Volume& sums, const Arrangement& arrangement,
                        const Destination& destination, const Window& window, Pointer room) const {
  Finishing job{sums.data, {}, {}, destination.epilogue};
  if (destination.epilogue.beta != 0) {
    job.old = load(destination.old.value_or(destination.tensor), window, arrangement, room).data;
    room = room + static_cast<Index>(tile_elements(sums.size, arrangement));
  }
  Coordinates bias_stride{};
  if (destination.bias) {
    Window channels;
    for (const Axis axis : {group_axis, channel_axis}) {
      channels.first[axis] = window.first[axis];
      channels.count[axis] = window.count[axis];
    }
    const Volume bias = load(*destination.bias, channels, arrangement, room);
    job.bias = room;
    for (const Axis axis : {group_axis, channel_axis}) bias_stride[axis] = bias.stride[axis];
  }
  Nest(sums.size, bias_stride, sums.stride, &Loop::to)
      .for_each_slab([&](Offsets at, const Slab& slab) {
        finish_({job.sums + at.to, job.old + at.to, job.bias + at.from, job.epilogue}, slab);
      });
}

}  // namespace faltung::cpu
