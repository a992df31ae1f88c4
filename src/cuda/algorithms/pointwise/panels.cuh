// Tiles of a matrix in shared memory, in the orientation that they have in global memory.
#pragma once

#include "cuda/algorithms/pointwise/shape.hpp"
#include "cuda/device/element.cuh"
#include "cuda/device/place.cuh"
#include "cuda/device/tma.cuh"

namespace faltung::cuda {

struct Span {
  int first;
  int end;
};

/// `First` by `Second` slots, which one warpgroup moves. What is contiguous is cut into panels, and
/// the chunks of a panel's row r are swizzled by `Twist` r, so that rows meet different banks.
template <class Element, Sheet Kind, int First, int Second, int SlotBytes, int Twist = 1>
class Panels {
  static constexpr bool is_turned = Kind.is_turned != 0;
  static constexpr int rows = is_turned ? Second : First;
  static constexpr int length = is_turned ? First : Second;
  static constexpr int along = is_turned ? 0 : 1;
  static constexpr int across = 1 - along;
  static constexpr int step = panel_width / SlotBytes;
  static constexpr int run_bytes = Kind.run * SlotBytes;
  /// The rows that the threads move at once.
  static constexpr int pass = warpgroup_threads * run_bytes / panel_width;
  static constexpr bool keeps_rows =
      !is_turned && Kind.is_mapped == 0 && Kind.digits[0] > 1 && rows <= 8 * pass;

 public:
  /// Where a thread's rows start, if they are few and take divisions to find.
  struct RowOffsets {
    unsigned at[keeps_rows ? parts_of(rows, pass) : 1];
  };

  static __forceinline__ RowOffsets offsets_of_rows(const MatrixArgument& matrix, Span first) {
    RowOffsets offsets{};
    if constexpr (keeps_rows) {
      unsigned row = first.first + threadIdx.x % warpgroup_threads / (panel_width / run_bytes);
#pragma unroll
      for (unsigned& offset : offsets.at) {
        offset = offset_of<Kind.digits[0]>(matrix.walks[0], row);
        // The compiler would else work them out again in each round, but it repeats no shuffle.
        offset = __shfl_sync(0xffffffffU, offset, static_cast<int>(threadIdx.x % warp_size));
        row += pass;
      }
    }
    return offsets;
  }

  __forceinline__ explicit Panels(char* memory) : memory_(memory) {}

  __forceinline__ char* at(unsigned first, unsigned second) const {
    const unsigned row = is_turned ? second : first;
    const unsigned byte = (is_turned ? first : second) * SlotBytes;
    return memory_ + (byte / panel_width * rows + row) * panel_width +
           (byte % panel_width ^ row * Twist % 8 * 16);
  }

  /// Starts the copies. What lies past the end of the matrix becomes zeros. TMA reports
  /// to `barrier`.
  __forceinline__ void load(const MatrixArgument& matrix, const TensorMap& map, Span first,
                            Span second, MBarrier& barrier,
                            const RowOffsets* kept = nullptr) const {
    if constexpr (Kind.is_mapped != 0) {
      if (threadIdx.x % warpgroup_threads != 0) return;
      load_mapped(map, matrix.walks[across], is_turned ? first.first : second.first,
                  is_turned ? second.first : first.first, barrier);
    } else {
      const auto* data = static_cast<const Element*>(matrix.data);
      for_each_run(
          matrix, first, second,
          [&](char* shared, int offset, bool present) {
            start_copy<run_bytes, Kind.uses_l1 != 0>(shared, data + offset, present);
          },
          kept);
    }
  }

  /// For some taps of a filter whose map has all taps in each row. The second span must lie within
  /// one tap.
  __forceinline__ void load_taps(const MatrixArgument& matrix, const TensorMap& map, Span first,
                                 Span second, MBarrier& barrier) const {
    if (threadIdx.x % warpgroup_threads != 0) return;
    const Walk& sum = matrix.walks[1];
    auto taps = static_cast<unsigned>(second.first);
    const int channel = take(taps, sum.bases[0]);
    const int tap = matrix.origin + offset_of<Kind.digits[1]>(sum, second.first - channel);
    barrier.expect_bytes(parts_of(length, step) * rows * panel_width);
    unroll<parts_of(length, step)>([&]<int Panel> {
      start_tile(memory_ + Panel * rows * panel_width, map,
                 tap + (is_turned ? first.first : channel) + Panel * step,
                 is_turned ? channel : first.first, barrier);
    });
  }

  /// Calls `move(shared, offset, present)` for each of this thread's runs.
  template <class Move>
  __forceinline__ void for_each_run(const MatrixArgument& matrix, Span first, Span second,
                                    const Move& move, const RowOffsets* kept = nullptr) const {
    const Span spans[2] = {first, second};
    const unsigned thread = threadIdx.x % warpgroup_threads;
    const auto own = static_cast<int>(thread % (panel_width / run_bytes));
    unroll<parts_of(length, step)>([&]<int Panel> {
      const int slot = Panel * step + own * Kind.run;
      if ((Panel + 1) * step > length && slot >= length) return;
      const int place = spans[along].first + slot;
      const unsigned offset =
          matrix.origin + offset_of<Kind.digits[along]>(matrix.walks[along], place);
      const int end = place < spans[along].end ? spans[across].end : 0;
#pragma unroll 16
      for (int first_row = 0; first_row < rows; first_row += pass) {
        const int row = first_row + static_cast<int>(thread / (panel_width / run_bytes));
        if (rows % pass != 0 && row >= rows) break;
        const int index = spans[across].first + row;
        const unsigned of_row = keeps_rows && kept != nullptr
                                    ? kept->at[first_row / pass]
                                    : offset_of<Kind.digits[across]>(matrix.walks[across], index);
        move(is_turned ? at(slot, row) : at(row, slot), static_cast<int>(offset + of_row),
             index < end);
      }
    });
  }

 private:
  __forceinline__ void load_mapped(const TensorMap& map, const Walk& walk, int place, unsigned row,
                                   MBarrier& barrier) const {
    static_assert(Twist == 1 && run_bytes == 16);
    constexpr int digits = Kind.digits[across];
    constexpr int panel_bytes = rows * panel_width;
    barrier.expect_bytes(parts_of(length, step) * panel_bytes);
    int indices[3] = {};
#pragma unroll
    for (int digit = 0; digit + 1 < digits; ++digit) indices[digit] = take(row, walk.bases[digit]);
    indices[digits - 1] = static_cast<int>(row);
    unroll<parts_of(length, step)>([&]<int Panel> {
      char* to = memory_ + Panel * panel_bytes;
      if constexpr (digits == 1) {
        start_tile(to, map, place + Panel * step, indices[0], barrier);
      } else {
        start_tile(to, map, place + Panel * step, indices, barrier);
      }
    });
  }

  // Past the end, the offset may wrap and is not used.
  template <int Digits>
  static __forceinline__ unsigned offset_of(const Walk& walk, unsigned index) {
    unsigned offset = 0;
#pragma unroll
    for (int digit = 0; digit + 1 < Digits; ++digit)
      offset += unsigned(take(index, walk.bases[digit])) * walk.strides[digit];
    return offset + index * walk.strides[Digits - 1];
  }

  char* memory_;
};

}  // namespace faltung::cuda
