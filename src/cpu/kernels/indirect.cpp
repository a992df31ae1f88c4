#include "cpu/kernels/indirect.hpp"

#include <cstring>
#include <utility>

#include "problem/checked.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/indirect.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

#include "cpu/kernels/activation-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace indirect {
namespace {

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

constexpr auto lanes = static_cast<Index>(hn::MaxLanes(Floats()));
// For 16 registers or for 32. The emulated target has the latter, so that any machine tests both.
constexpr int strip_vectors =
    HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3&& HWY_TARGET <= HWY_SSSE3 ? 2 : 4;
constexpr int most_vectors = std::max(strip_vectors, 3);
constexpr int most_rows = 6;
constexpr Index line_floats = line_bytes / sizeof(float);

constexpr int rows_beside(int vectors) { return std::min(most_rows, 6 * strip_vectors / vectors); }

// `sums` has the vectors of one pixel after those of another.
template <int Rows, int Vectors>
HWY_INLINE void store_tile(Vector (&sums)[Rows * Vectors], const EpilogueOp& epilogue,
                           const float* bias, float* const* pixels, Index channel) {
  const Floats tag;
  const Vector alpha = hn::Set(tag, float(epilogue.alpha));
#pragma GCC unroll 4
  for (int column = 0; column < Vectors; ++column) {
    const Vector offset = bias == nullptr ? hn::Zero(tag) : hn::LoadU(tag, bias + column * lanes);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row)
      sums[row * Vectors + column] = hn::MulAdd(alpha, sums[row * Vectors + column], offset);
  }
  if (epilogue.beta != 0) {
    const Vector beta = hn::Set(tag, float(epilogue.beta));
#pragma GCC unroll 32
    for (int at = 0; at < Rows * Vectors; ++at) {
      const float* const old = pixels[at / Vectors] + channel + at % Vectors * lanes;
      sums[at] = hn::MulAdd(beta, hn::LoadU(tag, old), sums[at]);
    }
  }
  apply_short_activation(tag, epilogue.activation, sums);
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    float* const to = pixels[row] + channel;
#pragma GCC unroll 4
    for (int column = 0; column < Vectors; ++column)
      hn::StoreU(sums[row * Vectors + column], tag, to + column * lanes);
  }
}

template <int Rows, int Vectors>
HWY_INLINE void multiply_tile(const IndirectProduct& job, Index pixel, Lookahead& ahead) {
  const Floats tag;
  float* const* const outputs = &job.output.pixels[pixel];
  Vector sums[Rows * Vectors];
#pragma GCC unroll 32
  for (int at = 0; at < Rows * Vectors; ++at) {
    sums[at] = hn::Zero(tag);
    if (at % Vectors * lanes % line_floats == 0)
      __builtin_prefetch(outputs[at / Vectors] + job.output.first_channel + at % Vectors * lanes,
                         1);
  }
  const float* filter = job.filter;
  const Index end = job.channels.first + job.channels.count;
  for (Index tap = 0; tap < job.taps; ++tap) {
    const float* rows[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) rows[row] = job.inputs[tap * job.pitch + pixel + row];
#pragma GCC unroll 4
    for (Index channel = job.channels.first; channel < end; ++channel, filter += Vectors * lanes) {
      ahead.advance();
      Vector strip[Vectors];
#pragma GCC unroll 32
      for (int at = 0; at < Rows * Vectors; ++at) {
        if (at < Vectors) strip[at] = hn::LoadU(tag, filter + at * lanes);
        sums[at] =
            hn::MulAdd(hn::Set(tag, rows[at / Vectors][channel]), strip[at % Vectors], sums[at]);
      }
    }
  }
  store_tile<Rows, Vectors>(sums, job.output.epilogue, job.output.bias, outputs,
                            job.output.first_channel);
}

// `pixels` are a multiple of the rows.
template <int Rows, int Vectors>
void multiply_tiles(const IndirectProduct& job, Range pixels, Lookahead& ahead) {
  Lookahead own = ahead;
  for (Index pixel = pixels.first; pixel < pixels.first + pixels.count; pixel += Rows)
    multiply_tile<Rows, Vectors>(job, pixel, own);
  ahead = own;
}

using TileKernel = decltype(&multiply_tiles<1, 1>);

template <int Rows, int Vectors>
constexpr TileKernel tile_kernel() {
  if constexpr (Rows > rows_beside(Vectors)) {
    return nullptr;
  } else {
    return multiply_tiles<Rows, Vectors>;
  }
}

template <int... Shapes>
constexpr auto tile_table(std::integer_sequence<int, Shapes...> /*shapes*/) {
  return std::array{tile_kernel<Shapes % most_rows + 1, Shapes / most_rows + 1>()...};
}

void multiply(const IndirectProduct& job) {
  static constexpr auto kernels =
      tile_table(std::make_integer_sequence<int, most_rows * most_vectors>());
  const TileKernel* const by_rows = &kernels[(job.vectors - 1) * most_rows];
  // Tiles differ by one row at most, since a few rows alone would wait on their own sums.
  const auto pixels = static_cast<int>(job.output.pixels.size());
  const int tiles = ceil_div(pixels, rows_beside(static_cast<int>(job.vectors)));
  const int rows = pixels / tiles;
  const int in_taller = pixels % tiles * (rows + 1);
  const auto turns = std::max(1, static_cast<int>(job.taps * job.channels.count) * tiles);
  const auto bytes = static_cast<int>(std::min(job.next_bytes, line_bytes * turns));
  Lookahead ahead{bytes == 0 ? reinterpret_cast<std::uintptr_t>(job.filter) : job.next_address,
                  std::uintptr_t(ceil_div(bytes, turns))};
  if (in_taller > 0) by_rows[rows](job, {0, in_taller}, ahead);
  by_rows[rows - 1](job, {in_taller, pixels - in_taller}, ahead);
}

// Each pixel that is loaded serves all the taps that meet it.
template <int Taps, int Step, int Width>
HWY_INLINE void add_run(const float* const* inputs, Index channel, const float* filter,
                        Vector (&sums)[Width]) {
  const Floats tag;
  Vector weights[Taps];
#pragma GCC unroll 7
  for (int tap = 0; tap < Taps; ++tap) weights[tap] = hn::LoadU(tag, filter + tap * lanes);
#pragma GCC unroll 21
  for (int column = 0; column < (Width - 1) * Step + Taps; ++column) {
    Vector pixel = hn::LoadU(tag, inputs[column] + channel);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
    // GCC would otherwise load it again for each tap.
    asm("" : "+v"(pixel.raw));
#endif
#pragma GCC unroll 7
    for (int tap = 0; tap < Taps; ++tap) {
      const int result = (column - tap) / Step;
      if (column >= tap && (column - tap) % Step == 0 && result < Width)
        sums[result] = hn::MulAdd(pixel, weights[tap], sums[result]);
    }
  }
}

template <int Taps, int Step, int Width>
void slide_row(const IndirectSlide& given) {
  // A copy, which no store can change.
  const IndirectSlide job = given;
  const IndirectOutput& output = job.output;
  constexpr Index tile_bytes = Index{Width} * lanes * sizeof(float);
  Index ahead = 0;
  for (Index result = 0; result < std::ssize(output.pixels); result += Width) {
    const float* filter = job.filter;
    for (Index done = 0; done < job.channels; done += lanes, filter += job.vector_stride) {
      for (const std::uintptr_t row : job.next_rows) {
        Lookahead lines{row + ahead, line_bytes};
#pragma GCC unroll 16
        for (Index at = 0; at < Step * tile_bytes; at += line_bytes) lines.advance();
      }
      ahead += Step * tile_bytes;
      const Index place = std::min(done, job.channels - lanes);
      const Index channel = output.first_channel + place;
      Vector sums[Width];
#pragma GCC unroll 8
      for (Vector& sum : sums) sum = hn::Zero(Floats());
      for (const auto [inputs, offset] : job.runs)
        add_run<Taps, Step>(inputs + result * Step, channel, filter + offset, sums);
      for (const auto [inputs, offset] : job.single_taps)
        add_run<1, 1>(inputs + result, channel, filter + offset, sums);
      store_tile<Width, 1>(sums, output.epilogue,
                           output.bias == nullptr ? nullptr : output.bias + place,
                           &output.pixels[result], channel);
    }
  }
}

template <int... Shapes>
constexpr auto slide_table(std::integer_sequence<int, Shapes...> /*shapes*/) {
  return std::array{slide_row<Shapes / 6 * 2 + 3, Shapes / 3 % 2 + 1, slide_widths[Shapes % 3]>...};
}

void slide(const IndirectSlide& job) {
  static constexpr auto kernels = slide_table(std::make_integer_sequence<int, 18>());
  const Index width = std::ranges::find(slide_widths, job.width) - slide_widths.begin();
  kernels[(job.run_taps / 2 - 1) * 6 + (job.result_step - 1) * 3 + width](job);
}

void activate_pixels(const IndirectOutput& output, Index channels) {
  if (is_short(output.epilogue.activation)) return;
  const Floats tag;
  visit_activation(tag, output.epilogue, [&](const auto& function) HWY_ATTR {
    const Index whole = channels / lanes * lanes;
    const Index first = output.first_channel;
    for (float* const pixel : output.pixels) {
      float* const values = pixel + first;
#pragma GCC unroll 2
      for (Index at = 0; at < whole; at += lanes)
        hn::StoreU(function(hn::LoadU(tag, values + at)), tag, values + at);
      if (whole == channels) continue;
      float rest[lanes] = {};
      std::memcpy(rest, values + whole, (channels - whole) * sizeof(float));
      hn::StoreU(function(hn::LoadU(tag, rest)), tag, rest);
      std::memcpy(values + whole, rest, (channels - whole) * sizeof(float));
    }
  });
}

}  // namespace

}  // namespace indirect

IndirectKernels describe_indirect() {
  return {indirect::lanes, indirect::strip_vectors, indirect::multiply, indirect::slide,
          indirect::activate_pixels};
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_indirect);

IndirectKernels indirect_kernels() { return HWY_DYNAMIC_DISPATCH(describe_indirect)(); }

}  // namespace faltung::cpu
#endif
