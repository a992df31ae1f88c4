// The scale, the shift and the activation of a, on its fragments. Past the ends of the sum they
// turn zeros into other numbers, which meet the zeros of b.
#pragma once

#include "cuda/algorithms/pointwise/job.cuh"
#include "cuda/device/epilogue.cuh"
#include "cuda/device/fragments.cuh"
#include "cuda/device/warpgroup.cuh"

namespace faltung::cuda {

template <class Element, PointwiseShape Shape>
class PointwisePrologue {
  static constexpr int word = word_length<Element>;
  static constexpr int table_channels = Shape.prologue_channels;
  static constexpr bool is_affine = Shape.prologue.coefficient_bytes != 0;
  /// As in the filter's gradient.
  static constexpr bool has_rows_of_channels = is_affine && table_channels == 0;
  static constexpr bool is_by_sample = Shape.prologue.is_per_sample != 0;

 public:
  /// All of the block's threads make one, ahead of a barrier. The table holds the scales of each
  /// word's channels, and then their shifts.
  __forceinline__ PointwisePrologue(const PointwiseArguments& arguments, float* tables)
      : arguments_(arguments), tables_(tables), table_(tables) {
    if constexpr (!is_by_sample) fill_table<pointwise_threads>(0);
  }

  /// `first_row` is the warp's, in the job.
  __forceinline__ void begin(const Job& job, int warpgroup, int first_row) {
    if constexpr (has_rows_of_channels) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        channels_[i] =
            smaller(job.rows.first + first_row + lane_number() / 4 + 8 * i, job.rows.end - 1);
      }
      read_rows(job.sum.first);
    } else if constexpr (is_by_sample) {
      // Writing the last job's result has taken all warps past their use of the table.
      table_ = tables_ + warpgroup * 2 * table_channels;
      fill_table<warpgroup_threads>(job.sample);
      sync_warpgroup(warpgroup);
    }
  }

  /// For the fragment that starts at `first` in the sum.
  __forceinline__ void apply(Bits<16>& words, int first) {
    if constexpr (has_rows_of_channels && is_by_sample) {
      if (first == next_sample_ && first < arguments_.a.walks[1].count) read_rows(first);
    }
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
            activated_bits<Shape.prologue.activation>(values, arguments_.prologue.slope).at[0];
      }
    }
  }

 private:
  template <int Threads>
  __forceinline__ void fill_table(int sample) const {
    const PrologueArguments& given = arguments_.prologue;
    for (int channel = int(threadIdx.x % Threads); channel < table_channels; channel += Threads) {
      const int last = arguments_.a.walks[1].count - 1;
      float* const own = table_ + channel / word * 2 * word + channel % word;
      own[0] =
          channel > last ? 0 : read_coefficient(given.scale, sample, smaller(channel, last), 1);
      own[word] =
          channel > last ? 0 : read_coefficient(given.shift, sample, smaller(channel, last), 0);
    }
  }

  /// The coefficients of this lane's two rows, in the sample of that pixel.
  __forceinline__ void read_rows(unsigned pixel) {
    int sample = 0;
    if constexpr (is_by_sample) {
      take(pixel, arguments_.sample_pixels);
      sample = static_cast<int>(pixel);
      next_sample_ = (sample + 1) * static_cast<int>(arguments_.sample_pixels.value);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scales_[i] = read_coefficient(arguments_.prologue.scale, sample, channels_[i], 1);
      shifts_[i] = read_coefficient(arguments_.prologue.shift, sample, channels_[i], 0);
    }
  }

  const PointwiseArguments& arguments_;
  float* tables_;
  float* table_;
  int channels_[2] = {};
  /// Its first pixel.
  int next_sample_ = 0;
  float scales_[2] = {};
  float shifts_[2] = {};
};

}  // namespace faltung::cuda
