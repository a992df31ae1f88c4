// A matrix product on the tensor cores that gathers its factors, for any pass, filter and strides.
#pragma once

#include "cuda/algorithms/implicit_gemm/places.cuh"
#include "cuda/algorithms/implicit_mma/shape.hpp"
#include "cuda/device/fragments.cuh"

namespace faltung::cuda {

/// Lists in shared memory, for some lines or terms: the offsets in one factor, and the positions on
/// each axis that may meet padding. Those follow each other.
struct PlaceLists {
  const unsigned* offsets;
  const unsigned* positions;
  int pitch;
};

/// One factor of a round, on its way from global memory through registers into shared memory.
template <class Element, MmaFactor Factor, int PaddedAxes, int Threads>
class GatheredFactor {
  static constexpr int chunk = chunk_length<Element>;
  static constexpr bool is_turned = Factor.is_turned();
  static constexpr int pitch = Factor.pitch(chunk);
  static constexpr int units = Factor.lines * mma_chunks;
  static constexpr int own_units = parts_of(units, Threads);
  static constexpr int loads = Factor.has_runs != 0 ? 1 : chunk;
  static constexpr int load_bytes = 16 / loads;
  using Listed = Words<unsigned, smaller(loads, 4)>;

 public:
  /// Terms from `count` on, and places in the padding, become zeros.
  __forceinline__ void load(const void* data, const int (&space)[3], const PlaceLists& lines,
                            const PlaceLists& terms, int count) {
    const PlaceLists& along = is_turned ? lines : terms;
    const PlaceLists& across = is_turned ? terms : lines;
#pragma unroll
    for (int own = 0; own < own_units; ++own) {
      const Unit unit(own);
      if (!unit.exists) break;
      bool present[loads];
#pragma unroll
      for (int i = 0; i < loads; ++i)
        present[i] = is_turned ? unit.row < count : i < count - unit.first;
#pragma unroll
      for (int axis = 0; axis < PaddedAxes; ++axis) {
        const unsigned start = across.positions[axis * across.pitch + unit.row];
        for_each_listed(
            along.positions + axis * along.pitch + unit.first,
            [&](int i, unsigned step) { present[i] &= start + step < unsigned(space[2 - axis]); });
      }
      const unsigned row = across.offsets[unit.row];
      for_each_listed(along.offsets + unit.first, [&](int i, unsigned offset) {
        loaded_[own][i] = load_global<load_bytes>(
            static_cast<const Element*>(data) + int(row + offset), present[i]);
      });
    }
  }

  __forceinline__ void store(Element* stage) const {
#pragma unroll
    for (int own = 0; own < own_units; ++own) {
      const Unit unit(own);
      if (!unit.exists) break;
      Bits<16> bits;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto& loaded = loaded_[own];
        if constexpr (loads == 8) {
          bits.at[word] = pair_of(loaded[2 * word].at[0], loaded[2 * word + 1].at[0]);
        } else {
          bits.at[word] = loaded[word % loads].at[word / loads];
        }
        if constexpr (is_same<Element, float>) bits.at[word] = round_to_tf32(bits.at[word]);
      }
      store_shared<16>(stage + unit.row * pitch + unit.first, bits);
    }
  }

  /// Sixteen lines from `line` on, two chunks deep: the a of one product, or the b of two.
  template <bool IsA>
  static __forceinline__ Words<unsigned, 4> fragment(const Element* stage, int line, int term) {
    if constexpr (is_turned) {
      return Turned<Element, IsA>([&](int row) { return stage + (term + row) * pitch + line; })
          .load(0, 8);
    } else {
      const int lane = lane_number();
      const int row = IsA ? row_of_lane() : lane % 8 + lane / 16 * 8;
      const int first = IsA ? column_of_lane<Element>() : lane / 8 % 2 * chunk;
      return load_matrices<4>(stage + (line + row) * pitch + term + first);
    }
  }

 private:
  /// A chunk in shared memory.
  struct Unit {
    __forceinline__ explicit Unit(int own) {
      constexpr unsigned rows = is_turned ? mma_chunks * chunk : Factor.lines;
      constexpr unsigned chunks = units / rows;
      const unsigned number = threadIdx.x + own * Threads;
      exists = units % Threads == 0 || number < units;
      row = static_cast<int>(Factor.has_runs != 0 ? number / chunks : number % rows);
      first = static_cast<int>(Factor.has_runs != 0 ? number % chunks : number / rows) * chunk;
    }

    bool exists;
    int row;
    int first;
  };

  template <class Use>
  static __forceinline__ void for_each_listed(const unsigned* list, const Use& use) {
    constexpr int count = sizeof(Listed) / 4;
#pragma unroll
    for (int first = 0; first < loads; first += count) {
      const Listed listed = *reinterpret_cast<const Listed*>(list + first);
#pragma unroll
      for (int i = 0; i < count; ++i) use(first + i, listed.at[i]);
    }
  }

  Bits<load_bytes> loaded_[own_units][loads];
};

template <class Element, MmaShape Shape>
class MmaBlock {
  static constexpr int chunk = chunk_length<Element>;
  static constexpr int depth = mma_chunks * chunk;
  static constexpr int threads = Shape.threads();
  static constexpr int rows = Shape.image.lines;
  static constexpr int columns = Shape.second.lines;
  static constexpr int padded_axes = Shape.padded_axes;
  static constexpr int row_tiles = Shape.warp_rows / 16;
  static constexpr int column_tiles = Shape.warp_columns / 8;
  static constexpr int term_pitch = 2 * mma_listed_terms;
  static constexpr int image_size = Shape.image.bytes(chunk) / sizeof(Element);
  static constexpr int stage_size = image_size + Shape.second.bytes(chunk) / sizeof(Element);
  using Image = GatheredFactor<Element, Shape.image, padded_axes, threads>;
  using Second = GatheredFactor<Element, Shape.second, 0, threads>;

 public:
  // Lines past the end repeat the first, and are not written.
  __forceinline__ explicit MmaBlock(const GemmArguments& arguments)
      : arguments_(arguments), tile_(arguments) {
    for (int row = thread(); row < rows; row += threads) {
      const int number = tile_.first_row + row;
      GemmPlace place = place_at(arguments.rows, number < arguments.rows.count ? number : 0);
      place.image += tile_.group * arguments.group_strides.image;
      keep(place, row_lists() + row, rows);
    }
    for (int column = thread(); column < columns; column += threads) {
      const int number = tile_.first_column + column;
      column_list()[column] =
          place_at(arguments.column_places, number < arguments.column_places.count ? number : 0)
              .image +
          tile_.group * arguments.group_strides.second;
    }
    list_terms(0);
    __syncthreads();
  }

  __forceinline__ void multiply() {
    load(0);
#pragma unroll 1
    for (int first = 0; first < tile_.terms; first += depth) {
      // The last loads through those slots preceded a barrier.
      if (first % mma_listed_terms == 0) list_terms(first + mma_listed_terms);
      Element* const stage = stages() + first / depth % 2 * stage_size;
      image_.store(stage);
      second_.store(stage + image_size);
      __syncthreads();
      load(first + depth);
      add_products(stage);
    }
    __syncthreads();
  }

  __forceinline__ void write() const {
    auto* const totals = reinterpret_cast<float*>(stages());
    const bool along_columns = arguments_.writes_along_columns != 0;
    const int row_pitch = along_columns ? columns + 8 : 1;
    const int column_pitch = along_columns ? 1 : rows + 4;
    const int lane = lane_number();
    float* const own = totals + (first_row() + lane / 4) * row_pitch +
                       (first_column() + lane % 4 * 2) * column_pitch;
#pragma unroll
    for (int i = 0; i < row_tiles * column_tiles * 4; ++i) {
      const int row = i / 4 / column_tiles;
      const int column = i / 4 % column_tiles;
      own[(16 * row + i % 4 / 2 * 8) * row_pitch + (8 * column + i % 2) * column_pitch] =
          sums_[row][column][i % 4];
    }
    __syncthreads();
    tile_.template write<Element, threads>(
        arguments_, row_lists() + rows,
        [&](int row, int column) { return totals[row * row_pitch + column * column_pitch]; });
  }

 private:
  static __forceinline__ int thread() { return static_cast<int>(threadIdx.x); }
  static __forceinline__ int first_row() {
    return thread() / warp_size % (rows / Shape.warp_rows) * Shape.warp_rows;
  }
  static __forceinline__ int first_column() {
    return thread() / warp_size / (rows / Shape.warp_rows) * Shape.warp_columns;
  }

  static __forceinline__ unsigned* row_lists() { return shared_memory<unsigned>(); }
  static __forceinline__ unsigned* term_lists() { return row_lists() + (2 + padded_axes) * rows; }
  static __forceinline__ unsigned* column_list() {
    return term_lists() + (2 + padded_axes) * term_pitch;
  }
  static __forceinline__ Element* stages() {
    return reinterpret_cast<Element*>(column_list() + columns);
  }

  static __forceinline__ void keep(const GemmPlace& place, unsigned* slot, int pitch) {
    slot[0] = place.image;
    slot[pitch] = place.other;
#pragma unroll
    for (int axis = 0; axis < padded_axes; ++axis) slot[(2 + axis) * pitch] = place.space[2 - axis];
  }

  __forceinline__ void list_terms(int first) const {
    if (thread() >= mma_listed_terms) return;
    keep(place_at(arguments_.terms, tile_.first_term + first + thread()),
         term_lists() + first % term_pitch + thread(), term_pitch);
  }

  __forceinline__ void load(unsigned first) {
    const unsigned* const terms = term_lists() + first % term_pitch;
    const int count = tile_.terms - static_cast<int>(first);
    image_.load(arguments_.image, arguments_.space, {row_lists(), row_lists() + 2 * rows, rows},
                {terms, terms + 2 * term_pitch, term_pitch}, count);
    second_.load(arguments_.second, arguments_.space, {column_list(), nullptr, 0},
                 {terms + term_pitch, nullptr, 0}, count);
  }

  __forceinline__ void add_products(const Element* stage) {
#pragma unroll
    for (int term = 0; term < depth; term += 2 * chunk) {
      Words<unsigned, 4> b[column_tiles / 2];
#pragma unroll
      for (int pair = 0; pair < column_tiles / 2; ++pair)
        b[pair] =
            Second::template fragment<false>(stage + image_size, first_column() + 16 * pair, term);
#pragma unroll
      for (int row = 0; row < row_tiles; ++row) {
        const auto a = Image::template fragment<true>(stage, first_row() + 16 * row, term);
#pragma unroll
        for (int column = 0; column < column_tiles; ++column)
          cuda::multiply<Element, 2>(sums_[row][column], a.at, b[column / 2].at + column % 2 * 2);
      }
    }
  }

  const GemmArguments& arguments_;
  GemmTile<rows, columns> tile_;
  Image image_;
  Second second_;
  float sums_[row_tiles][column_tiles][4] = {};
};

template <class Element, MmaShape Shape>
void implicit_mma(const GemmArguments& arguments) {
  MmaBlock<Element, Shape> block(arguments);
  block.multiply();
  if (arguments.splits > 1 || arguments.bare_sums != 0) admit_next_kernel();
  block.write();
}

}  // namespace faltung::cuda
