// The kernels around a Fourier transform: into its patches, the product of spectra, and out again.
#pragma once

#include "cuda/algorithms/fft/arguments.hpp"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/place.cuh"

namespace faltung::cuda {

/// Finds the offset in the tensor of one real of a patch. False if it has none.
__forceinline__ bool find_element(const PatchArguments& arguments, unsigned patch,
                                  unsigned position, Index& offset) {
  offset = arguments.origin + take(patch, arguments.channels) * arguments.channel_stride;
  offset += take(patch, arguments.middles) * arguments.middle_stride;
  bool present = true;
#pragma unroll
  for (int number = 2; number >= 0; --number) {
    const PatchAxis& axis = arguments.axes[number];
    const int within = take(position, axis.length);
    const int spread = take(patch, axis.tiles) * axis.advance + within - axis.pad;
    auto index = static_cast<unsigned>(spread);
    present &= take(index, axis.step) == 0;
    present &= spread >= 0 && within < axis.limit && index < unsigned(axis.size);
    offset += index * axis.stride;
  }
  offset += patch * arguments.outer_stride;
  return present;
}

/// Moves the reals of the patches. `IsOutput` writes the tensor, with the epilogue.
template <class Element, bool IsOutput>
void move_patches(const PatchArguments& arguments) {
  auto* const patches = const_cast<double*>(in_turn<double>(arguments.patches));
  if (IsOutput && !is_closed(once_written<unsigned>(arguments.gate))) return;
  const unsigned length = arguments.runs.value * arguments.run.value;
  struct Move {
    double* real;
    Element* element;
    int channel;
    bool is_wanted;
    double value;
  } moves[moves_per_thread];
#pragma unroll
  for (int i = 0; i < moves_per_thread; ++i) {
    Move& move = moves[i];
    unsigned rest = (blockIdx.x * moves_per_thread + i) * spectra_threads + threadIdx.x;
    const bool is_real = rest < arguments.count;
    unsigned position = take(rest, arguments.run);
    move.channel = take(rest, arguments.channels);
    position += take(rest, arguments.runs) * arguments.run.value;
    const unsigned patch = rest * arguments.channels.value + move.channel;
    Index offset = 0;
    const bool present = find_element(arguments, patch, position, offset) && is_real;
    move.real = patches + (patch * length + position);
    move.element = static_cast<Element*>(arguments.tensor) + offset;
    move.is_wanted = IsOutput ? present : is_real;
    move.value = IsOutput ? Vector<double, 1>::load(move.real, present).at[0]
                          : Vector<Element, 1>::load(move.element, present).at[0];
  }
#pragma unroll
  for (const Move& move : moves) {
    if (!move.is_wanted) continue;
    if constexpr (IsOutput) {
      const auto* bias = static_cast<const Element*>(arguments.bias);
      if (bias != nullptr) bias += move.channel * arguments.bias_stride;
      finish(arguments.epilogue, move.value, bias, *move.element);
    } else {
      *move.real = move.value;
    }
  }
}

/// A thread has `Rows` by `Columns` sums at one frequency.
template <int Rows, int Columns>
void multiply_spectra(const SpectraArguments& arguments) {
  using Complex = Vector<double, 2>;
  unsigned rest = blockIdx.x * spectra_threads + threadIdx.x;
  if (rest >= arguments.count) return;
  const int frequency = take(rest, arguments.frequencies);
  const int first_column = take(rest, arguments.column_tiles) * Columns;
  const int group = take(rest, arguments.groups);
  const int first_row = static_cast<int>(rest) * Rows;
  const auto address = [&](const SpectraOperand& operand, int kept, int summed) {
    const Index spectrum =
        kept * operand.kept_stride + group * operand.group_stride + summed * operand.summed_stride;
    return static_cast<double*>(operand.data) +
           2 * (spectrum * arguments.frequencies.value + frequency);
  };

  Complex sums[Rows][Columns] = {};
#pragma unroll 2
  for (int i = 0; i < arguments.summed; ++i) {
    Complex seconds[Columns];
#pragma unroll
    for (int column = 0; column < Columns; ++column) {
      seconds[column] = Complex::load(address(arguments.second, first_column + column, i),
                                      first_column + column < arguments.columns);
    }
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const Complex first = Complex::load(address(arguments.first, first_row + row, i),
                                          first_row + row < arguments.rows);
#pragma unroll
      for (int column = 0; column < Columns; ++column) {
        const double* second = seconds[column].at;
        sums[row][column].at[0] += first.at[0] * second[0] + first.at[1] * second[1];
        sums[row][column].at[1] += first.at[1] * second[0] - first.at[0] * second[1];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < Rows * Columns; ++i) {
    const int row = first_row + i / Columns;
    const int column = first_column + i % Columns;
    store_global<Complex::bytes>(address(arguments.out, row, column),
                                 sums[i / Columns][i % Columns].bits(),
                                 row < arguments.rows && column < arguments.columns);
  }
}

}  // namespace faltung::cuda
