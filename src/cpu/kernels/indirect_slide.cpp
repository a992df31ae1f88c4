#include "cpu/kernels/indirect_slide.hpp"

#include <algorithm>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/indirect_slide.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

#include "cpu/kernels/indirect-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace indirect {
namespace {

// Calls `meet(pixel, tap, result)` for all terms of a run.
template <int Taps, int Step, int Width, class Element = float, class Meet>
HWY_INLINE void for_each_term(const float* const* inputs, Index channel, const Meet& meet) {
  // GCC would otherwise keep each column's offset in a register of its own.
  asm("" : "+r"(inputs));
#pragma GCC unroll 21
  for (int column = 0; column < (Width - 1) * Step + Taps; ++column) {
    const Vector pixel =
        in_register(AllLanes::load(elements_of<Element>(inputs[column]) + channel));
#pragma GCC unroll 7
    for (int tap = 0; tap < Taps; ++tap) {
      const int result = (column - tap) / Step;
      if (column >= tap && (column - tap) % Step == 0 && result < Width) meet(pixel, tap, result);
    }
  }
}

// Asks for as much of a row as one vector of each of that many pixels takes.
template <class Element, int Pixels, bool Writes = false>
HWY_INLINE void ask_for(std::uintptr_t row, Index vectors_done) {
  constexpr Index bytes = Index{Pixels} * lanes * sizeof(Element);
  const auto* const first = std::bit_cast<const char*>(row + vectors_done * bytes);
  // Into the first level, which streams from main memory a tenth faster on Zen 5.
#pragma GCC unroll 16
  for (Index at = 0; at < bytes; at += line_bytes)
    Writes ? prefetch_to_write(first + at) : __builtin_prefetch(first + at);
}

template <int Step, int Width, bool Writes, class Element = float>
HWY_INLINE void ask_for_next(const SlideInput& input, Index vectors_done) {
  for (const std::uintptr_t row : input.next_rows)
    ask_for<Element, Step * Width>(row, vectors_done);
  if (input.next_results != 0) ask_for<Element, Width, Writes>(input.next_results, vectors_done);
}

template <class Element, int Taps, int Step, int Width>
HWY_INLINE void add_run(const float* const* inputs, Index channel, const float* filter,
                        Vector (&sums)[Width]) {
  Vector weights[Taps];
#pragma GCC unroll 7
  for (int tap = 0; tap < Taps; ++tap) weights[tap] = AllLanes::load(filter + tap * lanes);
  for_each_term<Taps, Step, Width, Element>(
      inputs, channel, [&](Vector pixel, int tap, int result) HWY_ATTR {
        sums[result] = hn::MulAdd(pixel, weights[tap], sums[result]);
      });
}

template <class Element, int Taps, int Step, int Width>
void slide_row(const IndirectSlide& given) {
  // A copy, which no store can change.
  const IndirectSlide job = given;
  const SlideInput& input = job.input;
  const IndirectOutput& output = job.output;
  Index turn = 0;
  for (Index result = 0; result < std::ssize(output.pixels); result += Width) {
    const float* filter = job.filter;
    for (Index done = 0; done < output.channels; done += lanes, filter += input.vector_stride) {
      ask_for_next<Step, Width, true, Element>(input, turn++);
      const Index place = std::min(done, output.channels - lanes);
      const Index channel = output.first_channel + place;
      Vector sums[Width];
#pragma GCC unroll 8
      for (Vector& sum : sums) sum = hn::Zero(Floats());
      for (const auto [inputs, offset] : input.runs)
        add_run<Element, Taps, Step>(inputs + result * Step, channel, filter + offset, sums);
      for (const auto [inputs, offset] : input.single_taps)
        add_run<Element, 1, 1>(inputs + result, channel, filter + offset, sums);
      store_tile<Width, 1, Element>(sums, output, &output.pixels[result], place, AllLanes());
    }
  }
}

template <class Element, int... Shapes>
constexpr auto slide_table(std::integer_sequence<int, Shapes...> /*shapes*/) {
  return std::array{
      slide_row<Element, Shapes / 6 * 2 + 3, Shapes / 3 % 2 + 1, slide_widths[Shapes % 3]>...};
}

template <class Element>
void slide(const IndirectSlide& job) {
  static constexpr auto kernels = slide_table<Element>(std::make_integer_sequence<int, 18>());
  const Index width = std::ranges::find(slide_widths, job.width) - slide_widths.begin();
  kernels[(job.input.run_taps / 2 - 1) * 6 + (job.input.result_step - 1) * 3 + width](job);
}

// The vectors from `place` on of the pixels from `result` on.
template <int Vectors>
HWY_INLINE void stream_tile(const IndirectSlide& job, Index result, Index place,
                            const float* filter) {
  const Index channel = job.output.first_channel + place;
  Vector sums[stream_width * Vectors];
#pragma GCC unroll 16
  for (Vector& sum : sums) sum = hn::Zero(Floats());
  for (const auto [inputs, offset] : job.input.single_taps) {
    const float* pixels[stream_width];
#pragma GCC unroll 4
    for (int row = 0; row < stream_width; ++row) pixels[row] = inputs[result + row] + channel;
#pragma GCC unroll 8
    for (int column = 0; column < Vectors; ++column) {
      const Vector weights =
          in_register(AllLanes::load(filter + column * job.input.vector_stride + offset));
#pragma GCC unroll 4
      for (int row = 0; row < stream_width; ++row) {
        Vector& sum = sums[row * Vectors + column];
        sum = hn::MulAdd(AllLanes::load(pixels[row] + column * lanes), weights, sum);
      }
    }
  }
  store_tile<stream_width, Vectors>(sums, job.output, &job.output.pixels[result], place,
                                    AllLanes());
}

void stream_row(const IndirectSlide& given) {
  constexpr int vectors = 4;
  const IndirectSlide job = given;
  const Index channels = job.output.channels;
  const Index stride = job.input.vector_stride;
  for (Index result = 0; result < std::ssize(job.output.pixels); result += stream_width) {
    const float* filter = job.filter;
    Index done = 0;
    for (; done + vectors * lanes <= channels; done += vectors * lanes, filter += vectors * stride)
      stream_tile<vectors>(job, result, done, filter);
    for (; done + 2 * lanes <= channels; done += 2 * lanes, filter += 2 * stride)
      stream_tile<2>(job, result, done, filter);
    for (; done < channels; done += lanes, filter += stride)
      stream_tile<1>(job, result, std::min(done, channels - lanes), filter);
  }
}

template <int Taps, int Step, int Width>
HWY_INLINE void add_run_gradient(const float* const* inputs, Index channel,
                                 const Vector (&dy)[Width], float* totals) {
  Vector sums[Taps];
#pragma GCC unroll 7
  for (Vector& sum : sums) sum = hn::Zero(Floats());
  for_each_term<Taps, Step, Width>(inputs, channel,
                                   [&](Vector pixel, int tap, int result) HWY_ATTR {
                                     sums[tap] = hn::MulAdd(pixel, dy[result], sums[tap]);
                                   });
#pragma GCC unroll 7
  for (int tap = 0; tap < Taps; ++tap)
    AllLanes::store(hn::Add(sums[tap], AllLanes::load(totals + tap * lanes)), totals + tap * lanes);
}

// A spare result would multiply a NaN of the image that is no term, so the widths must fit exactly.
template <int Taps, int Step, int Width>
HWY_INLINE void add_gradient_of(const IndirectSlideGradient& job, Index begin, Index end) {
  const SlideInput& input = job.input;
  Index turn = 0;
  for (Index result = begin; result < end; result += Width) {
    float* sums = job.sums;
    for (Index done = 0; done < job.channels.count; done += lanes, sums += input.vector_stride) {
      if (Width > 1) ask_for_next<Step, Width, false>(input, turn++);
      const Index channel = job.channels.first + std::min(done, job.channels.count - lanes);
      Vector dy[Width];
#pragma GCC unroll 8
      for (int at = 0; at < Width; ++at) dy[at] = AllLanes::load(job.dy[result + at] + channel);
      for (const auto [inputs, offset] : input.runs)
        add_run_gradient<Taps, Step>(inputs + result * Step, channel, dy, sums + offset);
      for (const auto [inputs, offset] : input.single_taps)
        add_run_gradient<1, 1>(inputs + result, channel, dy, sums + offset);
    }
  }
}

template <int Taps, int Step>
void add_row_gradient(const IndirectSlideGradient& given) {
  const IndirectSlideGradient job = given;
  const Index whole = std::ssize(job.dy) / gradient_width * gradient_width;
  add_gradient_of<Taps, Step, gradient_width>(job, 0, whole);
  add_gradient_of<Taps, Step, 1>(job, whole, std::ssize(job.dy));
}

void add_gradient(const IndirectSlideGradient& job) {
  static constexpr std::array kernels{add_row_gradient<3, 1>, add_row_gradient<3, 2>,
                                      add_row_gradient<5, 1>, add_row_gradient<5, 2>,
                                      add_row_gradient<7, 1>, add_row_gradient<7, 2>};
  kernels[(job.input.run_taps / 2 - 1) * 2 + job.input.result_step - 1](job);
}

}  // namespace
}  // namespace indirect

IndirectSlideKernels describe_indirect_slides(DType dtype) {
  if (dtype == DType::bf16) return {indirect::slide<BFloat16>, nullptr, nullptr};
  return {indirect::slide<float>, indirect::stream_row, indirect::add_gradient};
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_indirect_slides);

IndirectSlideKernels indirect_slide_kernels(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(describe_indirect_slides)(dtype);
}

}  // namespace faltung::cpu
#endif
