// A thread's part of one row of an image, in registers.
#pragma once

#include "cuda/algorithms/depthwise/shape.hpp"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/place.cuh"

namespace faltung::cuda {

/// The length of the shortest aligned run that holds both elements.
constexpr int shortest_run(int first, int last) {
  int length = 1;
  while (first / length != last / length) length *= 2;
  return length;
}

/// Columns [First, End) of a row. Those outside the image are zeros.
template <class Element, RowAccess Access, int First, int End>
struct Row {
  static constexpr int channels = Access.channels;
  static constexpr int columns = Access.columns;
  static constexpr Index stride = Access.column_stride;

  /// `line` points at column 0, which is column `left` of the image.
  static __forceinline__ Row load(const Image& image, const Element* line, int left, bool present) {
    Row row;
    if constexpr (columns > 0) {
      row.load_runs(line, left, image.space[2], present);
    } else {
#pragma unroll
      for (int column = First; column < End; ++column) {
        row.at[column] =
            load_pixel(line + column * stride, present && is_inside(left + column, image.space[2]));
      }
    }
    return row;
  }

  template <int Function>
  __forceinline__ void store(const Image& image, Element* line, int left, bool present,
                             ComputeType<Element> slope) const {
    constexpr int step = columns > 0 ? columns : 1;
#pragma unroll
    for (int column = First; column < End; column += step) {
      Vector<Element, channels * step> run;
#pragma unroll
      for (int i = 0; i < channels * step; ++i)
        run.at[i] = at[column + i / channels].at[i % channels];
      store_global<run.bytes>(line + column * stride, activated_bits<Function>(run, slope),
                              present && left + column < image.space[2]);
    }
  }

  Vector<Element, channels> at[End];

 private:
  // The image's width is a multiple of `columns`, so a run is wholly inside or outside.
  __forceinline__ void load_runs(const Element* line, int left, int width, bool present) {
    unroll<parts_of(End, columns), First / columns>([&]<int Run> {
      constexpr int first = Run * columns < First ? First : Run * columns;
      constexpr int end = smaller(End, (Run + 1) * columns);
      if constexpr (first < end) {
        constexpr int length = shortest_run(first, end - 1);
        constexpr int start = first / length * length;
        const auto run =
            Vector<Element, length>::load(line + start, present && is_inside(left + start, width));
#pragma unroll
        for (int column = first; column < end; ++column) at[column].at[0] = run.at[column - start];
      }
    });
  }

  // Gives each of the thread's channels the input channel that it reads.
  static __forceinline__ Vector<Element, channels> load_pixel(const Element* from, bool present) {
    constexpr int fan_in = Access.fan_in;
    constexpr int fan_out = Access.fan_out;
    if constexpr (fan_in == 1 && fan_out == 1) {
      return Vector<Element, channels>::load(from, present);
    } else {
      Vector<Element, channels> pixel;
#pragma unroll
      for (int c = 0; c < channels; ++c) {
        pixel.at[c] = c % fan_out != 0
                          ? pixel.at[c - c % fan_out]
                          : Vector<Element, 1>::load(from + c / fan_out * fan_in, present).at[0];
      }
      return pixel;
    }
  }
};

/// The prologue of a thread's channels.
template <class Element, DepthwiseShape Shape>
class RowPrologue {
  static constexpr int channels = Shape.in.channels;
  static constexpr bool is_affine = Shape.prologue.coefficient_bytes != 0;

 public:
  __forceinline__ RowPrologue(const PrologueArguments& arguments, const Place& at)
      : slope_(arguments.slope) {
#pragma unroll
    for (int c = 0; c < channels && is_affine; ++c) {
      scales_[c] = read_coefficient(arguments.scale, at.image, at.channel + c, 1);
      shifts_[c] = read_coefficient(arguments.shift, at.image, at.channel + c, 0);
    }
  }

  /// The arguments are those of Row::load. It leaves the zeros outside the image.
  template <RowAccess Access, int First, int End>
  __forceinline__ void apply(Row<Element, Access, First, End>& row, const Image& image, int left,
                             bool present) const {
    if constexpr (Shape.prologue.changes_values()) {
#pragma unroll
      for (int column = First; column < End; ++column) {
        auto& pixel = row.at[column];
#pragma unroll
        for (int c = 0; c < channels && is_affine; ++c)
          pixel.at[c] = pixel.at[c] * scales_[c] + shifts_[c];
        const auto bits = activated_bits<Shape.prologue.activation>(pixel, slope_);
        pixel =
            pixel.of(present && is_inside(left + column, image.space[2]) ? bits : decltype(bits){});
      }
    }
  }

 private:
  float slope_;
  float scales_[channels] = {};
  float shifts_[channels] = {};
};

template <class Element>
__forceinline__ Element* down(const Image& image, Element* first, int rows) {
  return first + wide_product(rows, image.strides.space[1]);
}

/// Row `row` of the tile that starts at `corner`, whose address is `first`.
template <class Result, class Element>
__forceinline__ Result load_row(const Image& image, const Element* first, const Place& corner,
                                int row) {
  return Result::load(image, down(image, first, row), corner.space[2],
                      is_inside(corner.space[1] + row, image.space[1]));
}

/// Finds the first input under a block of taps, or returns false if the block meets only zeros.
/// Tiles start on an input, unless tile and block are both 1.
template <Window Axis>
__forceinline__ bool locate(int output, int tap, int pad, int size, int& input) {
  constexpr Window window = Axis;
  const int position = output * window.stride + tap * window.dilation - pad;
  input = position / window.upsample;
  return position % window.upsample == 0 && input + window.inputs() > 0 && input < size;
}

}  // namespace faltung::cuda
