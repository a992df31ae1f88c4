// Lanes along the pixels need neighbours, so under a stride each row of a tile is sorted by phase.
#pragma once

#include "cpu/tiling/halo.hpp"

namespace faltung::cpu {

class RowPhases {
 public:
  RowPhases(const Halo& halo, Lanes lanes)
      : count_(lanes == Lanes::pixels ? halo.per_result(x_axis) : 1),
        per_tap_(halo.per_tap(x_axis)),
        arrangement_(halo.arrangement()) {}

  Index count() const { return count_; }

  double elements(Coordinates size) const {
    size[x_axis] = round_up(size[x_axis], count_);
    return tile_elements(size, arrangement_);
  }

  /// Vectors take every other element, and larger steps go one by one.
  double cycles_to_sort(const Coordinates& size) const {
    return count_ == 1 ? 0 : (count_ == 2 ? 0.25 : 1) * elements(size);
  }

  Volume load(const TilePacker& packer, const Volume& tensor, Window window, Pointer room) const {
    const Index step = window.step[x_axis];
    window.count[x_axis] = round_up(window.count[x_axis], count_);
    const Volume tile = make_tile(room, window.count, arrangement_);
    Volume part = tile;
    part.size[x_axis] = window.count[x_axis] /= count_;
    window.step[x_axis] *= count_;
    for (Index phase = 0; phase < count_; ++phase, window.first[x_axis] += step) {
      packer.load(tensor, window, part);
      part.data = part.data + part.size[x_axis];
    }
    return tile;
  }

  /// The table goes through the taps of a row fastest. Moves each entry's `side` from the first tap
  /// to its own, in a tile from `load`.
  void add_taps(std::span<Offsets> table, Index Offsets::* side, Index taps,
                const Volume& tile) const {
    for (Index tap = 0; tap < taps; ++tap) {
      const Index place = tap * per_tap_;
      const Index offset = place % count_ * (tile.size[x_axis] / count_) + place / count_;
      for (Index at = tap; at < std::ssize(table); at += taps) table[at].*side += offset;
    }
  }

 private:
  Index count_;
  Index per_tap_;
  Arrangement arrangement_;
};

}  // namespace faltung::cpu
