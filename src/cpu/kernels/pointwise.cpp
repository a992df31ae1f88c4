#include "cpu/kernels/pointwise.hpp"

#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/pointwise.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

#include "cpu/kernels/indirect-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace indirect {
namespace {

template <int Rows, int Vectors>
HWY_INLINE void store_plain_tile(Vector (&sums)[Rows * Vectors], const IndirectOutput& output,
                                 float* const* pixels, Index skipped, bool adds_old) {
  const Index channel = output.first_channel + skipped;
  if (output.bias != nullptr) {
#pragma GCC unroll 32
    for (int at = 0; at < Rows * Vectors; ++at)
      sums[at] = hn::Add(sums[at], AllLanes::load(output.bias + skipped + at % Vectors * lanes));
  }
  if (adds_old) {
#pragma GCC unroll 32
    for (int at = 0; at < Rows * Vectors; ++at) {
      const float* const old = old_of(output, pixels[at / Vectors] + channel);
      sums[at] = hn::Add(sums[at], AllLanes::load(old + at % Vectors * lanes));
    }
  }
  apply_short_activation(Floats(), output.epilogue.activation, sums);
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    float* const to = pixels[row] + channel;
#pragma GCC unroll 4
    for (int column = 0; column < Vectors; ++column)
      AllLanes::store(sums[row * Vectors + column], to + column * lanes);
  }
}

// A tile of pixels stays in the first cache for all strips. `pixels` are a multiple of the rows.
template <int Rows, int Vectors, bool HasOffsets>
void multiply_pixels(const IndirectProduct& job, Strips strips, Range pixels, Lookahead& given) {
  constexpr Index width = Vectors * lanes;
  Lookahead ahead = given;
  const Range channels = job.input.channels;
  // The loop counts up to 0, which spares it a register.
  const Index end = channels.first + channels.count;
  const Index* const offsets = HasOffsets ? strips.offsets + end : nullptr;
  const bool adds_old = job.output.epilogue.beta != 0;
  for (Index pixel = pixels.first; pixel < pixels.first + pixels.count; pixel += Rows) {
    const float* rows[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row)
      rows[row] = job.input.table[pixel + row] + (HasOffsets ? 0 : end);
    float* const* outputs = &job.output.pixels[pixel];
    for (Index strip = 0; strip < strips.count; ++strip) {
      Vector sums[Rows * Vectors];
      begin_tile<Rows, Vectors>(sums, outputs, job.output.first_channel + strip * width);
      const float* filter = job.filter + strip * strips.stride;
#pragma GCC unroll 2
      for (Index channel = -channels.count; channel < 0; ++channel, filter += width) {
        ahead.advance();
        add_channel<Rows, Vectors>(rows, HasOffsets ? offsets[channel] : channel, filter, sums);
      }
      // GCC would otherwise keep the addresses of the results on the stack.
      asm("" : "+r"(outputs));
      store_plain_tile<Rows, Vectors>(sums, job.output, outputs, strip * width, adds_old);
    }
  }
  given = ahead;
}

using PixelKernel = decltype(&multiply_pixels<1, 1, false>);

template <int Rows, int Vectors, bool HasOffsets>
constexpr PixelKernel pixel_kernel() {
  if constexpr (Rows > rows_beside(Vectors)) {
    return nullptr;
  } else {
    return multiply_pixels<Rows, Vectors, HasOffsets>;
  }
}

template <int... Shapes>
constexpr auto pixel_table(std::integer_sequence<int, Shapes...> /*shapes*/) {
  return std::array{
      pixel_kernel<Shapes / 2 % most_rows + 1, Shapes / 2 / most_rows + 1, Shapes % 2 == 1>()...};
}

void multiply_pointwise(const IndirectProduct& job, const Strips& strips) {
  static constexpr auto kernels =
      pixel_table(std::make_integer_sequence<int, 2 * most_rows * most_vectors>());
  const int vectors =
      static_cast<int>(job.output.channels / lanes) / static_cast<int>(strips.count);
  const auto kernel_for = [&](int rows) {
    return kernels[((vectors - 1) * most_rows + rows - 1) * 2 +
                   (strips.offsets == nullptr ? 0 : 1)];
  };
  const Tiling tiling(std::ssize(job.output.pixels), vectors);
  Lookahead ahead =
      spread(job.next, job.input.channels.count * strips.count * tiling.tiles, job.filter);
  if (tiling.taller.count > 0) kernel_for(tiling.rows + 1)(job, strips, tiling.taller, ahead);
  kernel_for(tiling.rows)(job, strips, tiling.others, ahead);
}

}  // namespace
}  // namespace indirect

PointwiseKernel describe_pointwise() { return indirect::multiply_pointwise; }

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_pointwise);

PointwiseKernel pointwise_kernel() { return HWY_DYNAMIC_DISPATCH(describe_pointwise)(); }

}  // namespace faltung::cpu
#endif
