// One spatial axis of a kernel's tile, as far as it is known when the kernel compiles.
#pragma once

#include "problem/geometry.hpp"

namespace faltung::cuda {

inline constexpr int warp_size = 32;

constexpr int parts_of(int count, int part) { return (count + part - 1) / part; }
constexpr int padded_to(int count, int part) { return parts_of(count, part) * part; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }

/// The taps that meet inputs for every upsample-th output of a tile.
struct Phase {
  int taps;
  int first_tap;
  int tap_step;
  int first_input;
  int input_step;

  constexpr int tap(int number) const { return first_tap + number * tap_step; }
  constexpr int input(int number) const { return first_input + number * input_step; }
};

/// Backward-data is a forward pass on dy with upsample - 1 zeros between its elements. Positions
/// count those zeros, so which products meet them is known ahead, and none is computed.
struct Window {
  int stride = 1;
  int upsample = 1;
  int dilation = 1;
  int taps = 1;
  /// The taps run in blocks: unrolled within a block, in a loop over the blocks.
  int block = 1;
  int tile = 1;
  /// The positions by which a tile's inputs start early, so that they start on an aligned vector.
  int lead = 0;
  /// Whether a gradient's last tile may reach past the end of dy.
  int overhangs = 0;

  constexpr int position(int output, int tap) const {
    return lead + output * stride + tap * dilation;
  }

  /// One tile and one block read inputs [first_input, inputs).
  constexpr int first_input() const { return parts_of(lead, upsample); }
  constexpr int inputs() const { return position(tile - 1, block - 1) / upsample + 1; }
  /// Under one tile and the whole filter.
  constexpr int all_inputs() const { return position(tile - 1, taps - 1) / upsample + 1; }

  /// The tap of a block at which `input` meets `output` of the tile, or -1.
  constexpr int tap_for(int input, int output) const {
    const int distance = input * upsample - position(output, 0);
    const bool meets = distance >= 0 && distance % dilation == 0 && distance / dilation < block;
    return meets ? distance / dilation : -1;
  }

  /// The output below upsample at which `tap` meets an input.
  constexpr int phase_of(int tap) const {
    return (upsample - position(0, tap) % upsample) % upsample;
  }

  /// For `output` below upsample.
  constexpr Phase phase(int output) const {
    int step = 1;
    while (step * dilation % upsample != 0) ++step;
    for (int tap = 0; tap < smaller(step, taps); ++tap) {
      if (position(output, tap) % upsample != 0) continue;
      return {parts_of(taps - tap, step), tap, step, position(output, tap) / upsample,
              step * dilation / upsample};
    }
    return {};
  }
};

/// The parts of an epilogue that change the code.
struct EpilogueKind {
  int has_beta = 0;
  /// As the sums leave their registers.
  int activation = 0;
  int has_scale = 0;
  int has_wide_bias = 0;
  /// The rest is done as a finished tile leaves shared memory.
  int has_addend = 0;
  int norm = 0;
  int last_activation = 0;
  /// Statistics, or the sums of a gradient.
  int has_moments = 0;
  /// With one or two, the last activation's gradient takes its place.
  int saved_tensors = 0;

  constexpr bool has_statistics() const { return has_moments != 0 && saved_tensors == 0; }
  constexpr bool finishes_tiles() const {
    return has_addend + norm + has_moments + saved_tensors != 0;
  }
  /// How many plain stores of a tile it is about as long as.
  constexpr int passes() const {
    return 1 + has_beta + has_addend + (norm != 0 ? 2 : 0) + has_moments + saved_tensors;
  }
};

/// The same of a prologue. See Gathering.
struct PrologueKind {
  int activation = 0;
  int padding_mode = 0;
  int upsample[3] = {1, 1, 1};
  int join_axis = no_join;
  /// Of a scale and a shift, if there is either.
  int coefficient_bytes = 0;
  int is_per_sample = 0;

  constexpr bool changes_values() const { return activation != 0 || coefficient_bytes != 0; }
  /// About, for each element. The activations after a ReLU's kind need an exponential.
  constexpr int instructions() const {
    const bool is_short =
        activation <= int(Activation::relu) || activation == int(Activation::leaky_relu);
    return changes_values() ? (is_short ? 4 : 10) : 0;
  }
  constexpr bool moves_pixels() const {
    return padding_mode != 0 || join_axis != no_join || upsample[0] != 1 || upsample[1] != 1 ||
           upsample[2] != 1;
  }
};

}  // namespace faltung::cuda
