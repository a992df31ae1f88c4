// A matrix product on the CUDA cores that gathers its factors, for any pass, type and strides. Its
// sums go in short chains with a compensated total, so their error does not grow with their length.
#pragma once

#include "cuda/algorithms/implicit_gemm/places.cuh"

namespace faltung::cuda {

template <class Element, GemmShape Shape>
class GemmBlock {
  using Real = ComputeType<Element>;
  using Four = Words<Real, 4>;
  static constexpr GemmShape shape = Shape;
  static constexpr int threads = shape.threads();
  static constexpr int row_pitch = GemmShape::pitch_of(shape.rows);
  static constexpr int column_pitch = GemmShape::pitch_of(shape.columns);
  static constexpr int stage_reals = gemm_depth * (row_pitch + column_pitch);
  static constexpr int image_loads = shape.rows * gemm_depth / threads;
  static constexpr int second_loads = shape.columns * gemm_depth / threads;

  /// What gathering the image needs of a place, in one load.
  struct alignas(16) Source {
    int space[3];
    unsigned image;
  };

 public:
  __forceinline__ explicit GemmBlock(const GemmArguments& arguments)
      : arguments_(arguments), tile_(arguments) {
    // Rows past the end repeat the last, and are not written.
    for (int row = thread(); row < shape.rows; row += threads) {
      GemmPlace place =
          place_at(arguments.rows, smaller(tile_.first_row + row, arguments.rows.count - 1));
      place.image += tile_.group * arguments.group_strides.image;
      keep(row, place);
    }
#pragma unroll
    for (int i = 0; i < second_loads; ++i) {
      const int column =
          smaller(tile_.first_column + SecondSlot(i).line, arguments.column_places.count - 1);
      columns_[i] = place_at(arguments.column_places, column).image;
    }
    list_terms(0);
    __syncthreads();
  }

  __forceinline__ void multiply() {
    Real sums[8][8] = {};
    load(0);
    int first = 0;
    do {
      // Its slots are those of the chain before this one, whose last loads preceded a barrier.
      list_terms(first + gemm_chain);
      const int end = smaller(tile_.terms, first + gemm_chain);
#pragma unroll 1
      for (int term = first; term < end; term += gemm_depth) {
        Real* const stage = reals() + term / gemm_depth % 2 * stage_reals;
        store(stage);
        __syncthreads();
        load(term + gemm_depth);
        add_products(stage, sums);
      }
      add_to_totals(sums, first == 0);
      first += gemm_chain;
    } while (first < tile_.terms);
    __syncthreads();
  }

  __forceinline__ void write() const {
    tile_.template write<Element, threads>(arguments_, others(), [](int row, int column) {
      return totals()[column * row_pitch + row];
    });
  }

 private:
  static __forceinline__ int thread() { return static_cast<int>(threadIdx.x); }
  static __forceinline__ Real* reals() { return shared_memory<Real>(); }
  static __forceinline__ Real* totals() { return reals() + 2 * stage_reals; }
  static __forceinline__ Source* sources() {
    return reinterpret_cast<Source*>(reals() + shape.reals());
  }
  static __forceinline__ unsigned* others() {
    return reinterpret_cast<unsigned*>(sources() + shape.places());
  }

  static __forceinline__ void keep(int slot, const GemmPlace& place) {
    sources()[slot] = {{place.space[0], place.space[1], place.space[2]}, place.image};
    others()[slot] = place.other;
  }

  static __forceinline__ int slot_of(unsigned term) { return shape.rows + term % (2 * gemm_chain); }

  __forceinline__ void list_terms(int first) const {
    for (int term = first + thread(); term < smaller(tile_.terms, first + gemm_chain);
         term += threads) {
      GemmPlace place = place_at(arguments_.terms, tile_.first_term + term);
      place.other += tile_.group * arguments_.group_strides.second;
      keep(slot_of(term), place);
    }
  }

  /// Of a stage's factor with `Lines` rows or columns, the element that this thread moves `i`th.
  template <int Lines, bool AlongTerms>
  struct Slot {
    __forceinline__ explicit Slot(int i) {
      constexpr unsigned run = AlongTerms ? gemm_depth : Lines;
      constexpr unsigned width = smaller(run, threads);
      constexpr unsigned rounds = run / width;
      const int along = threadIdx.x % width + i % rounds * width;
      const int across = threadIdx.x / width + i / rounds * (threads / width);
      line = AlongTerms ? across : along;
      term = AlongTerms ? along : across;
    }

    int line;
    int term;
  };
  using ImageSlot = Slot<shape.rows, shape.image_along_terms != 0>;
  using SecondSlot = Slot<shape.columns, shape.second_along_terms != 0>;

  // Past the last term both factors are 0, and the slots hold nothing.
  __forceinline__ void load(int first) {
    const int slot = slot_of(first);
#pragma unroll
    for (int i = 0; i < image_loads; ++i) {
      const ImageSlot at(i);
      const Source row = sources()[at.line];
      const Source term = sources()[slot + at.term];
      bool present = at.term < tile_.terms - first;
#pragma unroll
      for (int axis = 3 - shape.padded_axes; axis < 3; ++axis)
        present &= is_inside(row.space[axis] + term.space[axis], arguments_.space[axis]);
      image_[i] = load_global<sizeof(Element)>(
          static_cast<const Element*>(arguments_.image) + int(row.image + term.image), present);
    }
#pragma unroll
    for (int i = 0; i < second_loads; ++i) {
      const SecondSlot at(i);
      const unsigned offset = others()[slot + at.term] + columns_[i];
      second_[i] =
          load_global<sizeof(Element)>(static_cast<const Element*>(arguments_.second) + int(offset),
                                       at.term < tile_.terms - first);
    }
  }

  __forceinline__ void store(Real* stage) const {
#pragma unroll
    for (int i = 0; i < image_loads; ++i) {
      const ImageSlot at(i);
      stage[at.term * row_pitch + at.line] = Vector<Element, 1>::of(image_[i]).at[0];
    }
#pragma unroll
    for (int i = 0; i < second_loads; ++i) {
      const SecondSlot at(i);
      stage[gemm_depth * row_pitch + at.term * column_pitch + at.line] =
          Vector<Element, 1>::of(second_[i]).at[0];
    }
  }

  // A thread's rows are two runs of four, half a warp's rows apart, and so are its columns.
  static __forceinline__ int own_row(int half) {
    const unsigned warp = threadIdx.x / warp_size % (shape.rows / gemm_warp_rows);
    return warp * gemm_warp_rows + half * (gemm_warp_rows / 2) + threadIdx.x / 2 % 8 * 4;
  }
  static __forceinline__ int own_column(int half) {
    const unsigned warp = threadIdx.x / warp_size / (shape.rows / gemm_warp_rows);
    const unsigned lane = threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2;
    return warp * gemm_warp_columns + half * (gemm_warp_columns / 2) + lane * 4;
  }

  static __forceinline__ void add_products(const Real* stage, Real (&sums)[8][8]) {
#pragma unroll
    for (int term = 0; term < gemm_depth; ++term) {
      Four rows[2];
      Four columns[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        rows[half] = *reinterpret_cast<const Four*>(stage + term * row_pitch + own_row(half));
        columns[half] = *reinterpret_cast<const Four*>(stage + gemm_depth * row_pitch +
                                                       term * column_pitch + own_column(half));
      }
#pragma unroll
      for (int i = 0; i < 64; ++i)
        sums[i / 8][i % 8] += columns[i / 32].at[i / 8 % 4] * rows[i % 8 / 4].at[i % 4];
    }
  }

  // What the total cannot hold starts the next chain.
  static __forceinline__ void add_to_totals(Real (&sums)[8][8], bool is_first) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int column = own_column(i / 8) + i / 2 % 4;
      Four& held = *reinterpret_cast<Four*>(totals() + column * row_pitch + own_row(i % 2));
      Four total{};
      if (!is_first) total = held;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        Real& sum = sums[i / 2][i % 2 * 4 + j];
        const Real next = total.at[j] + sum;
        sum = is_finite(next) ? sum - (next - total.at[j]) : 0;
        total.at[j] = next;
      }
      held = total;
    }
  }

  const GemmArguments& arguments_;
  GemmTile<shape.rows, shape.columns> tile_;
  /// Where this thread's columns start in the second factor.
  unsigned columns_[second_loads];
  Bits<sizeof(Element)> image_[image_loads];
  Bits<sizeof(Element)> second_[second_loads];
};

template <class Element, GemmShape Shape>
void implicit_gemm(const GemmArguments& arguments) {
  GemmBlock<Element, Shape> block(arguments);
  block.multiply();
  block.write();
}

/// A thread adds up the splits of one output.
template <class Element>
void add_splits(const GemmArguments& arguments) {
  const auto* const parts = once_written<ComputeType<Element>>(arguments.partial_sums);
  const unsigned count = arguments.rows.count * arguments.columns.value * arguments.groups.value;
  unsigned rest = blockIdx.x * gemm_adding_threads + threadIdx.x;
  if (rest >= count) return;
  double sum = 0;
#pragma unroll 8
  for (int split = 0; split < arguments.splits; ++split) sum += parts[Index{split} * count + rest];
  const int row = take(rest, unsigned(arguments.rows.count));
  const int column = take(rest, arguments.columns);
  finish_product<Element>(arguments, int(rest), place_at(arguments.rows, row).other, column, sum);
}

}  // namespace faltung::cuda
