// The scale, the shift and the activation of a, on its fragments. Past the ends of the sum they
// turn zeros into other numbers, which meet the zeros of b.
#pragma once

#include "cuda/algorithms/pointwise/job.cuh"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/fragments.cuh"

namespace faltung::cuda {

template <class Element, PointwiseShape Shape>
class PointwisePrologue {
  static constexpr int word = word_length<Element>;
  static constexpr int table_channels = Shape.prologue_channels;
  static constexpr bool is_affine = Shape.prologue.coefficient_bytes != 0;
  /// As in the filter's gradient.
  static constexpr bool has_rows_of_channels = is_affine && table_channels == 0;

 public:
  /// All of the block's threads make one, ahead of a barrier. The table holds the scales of each
  /// word's channels, and then their shifts.
  __forceinline__ PointwisePrologue(const PointwiseArguments& arguments, float* table)
      : arguments_(arguments.prologue), table_(table) {
    for (int channel = int(threadIdx.x); channel < table_channels; channel += pointwise_threads) {
      const int last = arguments.a.walks[1].count - 1;
      float* const own = table + channel / word * 2 * word + channel % word;
      own[0] =
          channel > last ? 0 : read_coefficient(arguments_.scale, 0, smaller(channel, last), 1);
      own[word] =
          channel > last ? 0 : read_coefficient(arguments_.shift, 0, smaller(channel, last), 0);
    }
  }

  /// `first_row` is the warp's, in the job.
  __forceinline__ void begin(const Job& job, int first_row) {
    if constexpr (has_rows_of_channels) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int channel =
            smaller(job.rows.first + first_row + lane_number() / 4 + 8 * i, job.rows.end - 1);
        scales_[i] = read_coefficient(arguments_.scale, 0, channel, 1);
        shifts_[i] = read_coefficient(arguments_.shift, 0, channel, 0);
      }
    }
  }

  /// For the fragment that starts at `first` in the sum.
  __forceinline__ void apply(Bits<16>& words, int first) const {
    if constexpr (!Shape.prologue.changes_values()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector<float, 2 * word> terms{};
      if constexpr (table_channels > 0) {
        const int channel = first + half * chunk_length<Element> + lane_number() % 4 * word;
        terms = terms.of(load_shared<8 * word>(table_ + 2 * channel));
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        auto values = Vector<Element, word>::of({words.at[2 * half + row]});
#pragma unroll
        for (int i = 0; i < word && is_affine; ++i) {
          values.at[i] = has_rows_of_channels ? values.at[i] * scales_[row] + shifts_[row]
                                              : values.at[i] * terms.at[i] + terms.at[word + i];
        }
        words.at[2 * half + row] =
            activated_bits<Shape.prologue.activation>(values, arguments_.slope).at[0];
      }
    }
  }

 private:
  const PrologueArguments& arguments_;
  const float* table_;
  float scales_[2] = {};
  float shifts_[2] = {};
};

}  // namespace faltung::cuda
