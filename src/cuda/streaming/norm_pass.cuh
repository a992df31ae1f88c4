// A NormPass. A thread keeps its channels, so that it reads their coefficients once.
#pragma once

#include "cuda/device/activation_gradient.cuh"
#include "cuda/device/run_sums.cuh"
#include "cuda/streaming/strip.cuh"

namespace faltung::cuda {

template <class Element, NormPassShape Shape>
class NormMapper {
  static constexpr int run = Shape.run;
  static constexpr int dys = Shape.dys;
  using Values = Vector<Element, run>;
  using Floats = Vector<float, run>;

 public:
  struct Loaded {
    Bits<Values::bytes> x;
    Bits<Values::bytes> addend;
    Bits<Values::bytes> preactivation;
    Bits<Values::bytes> dys[2];
  };

  __forceinline__ NormMapper(const NormPassArguments& arguments, const Strip<run>& strip)
      : arguments_(arguments),
        strip_(strip),
        means_(floats(arguments.mean)),
        scales_(floats(arguments.scale)),
        shifts_(floats(arguments.shift)),
        addend_scales_(floats(arguments.addend_scale)),
        gates_(floats(arguments.gate)),
        offsets_(floats(arguments.offset)),
        x_factors_(floats(arguments.x_factor)),
        constants_(floats(arguments.constant)) {}

  __forceinline__ Loaded load(int number) const {
    const bool present = number < strip_.count;
    const auto at = [&](const void* image, Index offset) {
      return load_global<Values::bytes>(static_cast<const Element*>(image) + offset, present);
    };
    const Index offset = strip_.offset + number * strip_.step;
    Loaded loaded{at(arguments_.x, offset),
                  at(arguments_.addend, offset),
                  at(arguments_.preactivation, offset),
                  {}};
#pragma unroll
    for (int i = 0; i < dys; ++i) {
      const Index pixel = strip_.pixel + number * arguments_.walk.rows;
      loaded.dys[i] = at(arguments_.dys[i], pixel * arguments_.dy_pitches[i] + strip_.channel);
    }
    return loaded;
  }

  __forceinline__ void finish(int number, const Loaded& loaded) {
    Values distances = Values::of(loaded.x);
    Values values;
#pragma unroll
    for (int i = 0; i < run; ++i) {
      distances.at[i] -= means_.at[i];
      values.at[i] = result_of(loaded, distances.at[i], i);
    }
    const auto bits = values.bits();
    if constexpr (Shape.has_y != 0)
      store_global<Values::bytes>(
          static_cast<Element*>(arguments_.y) + strip_.offset + number * strip_.step, bits);
    if constexpr (Shape.has_sums != 0) sums.add(Values::of(bits), distances);
  }

  RunSums<run> sums;

 private:
  // Loads whose results the shape does not use are dropped, here and above.
  __forceinline__ Floats floats(const ChannelFloats& of) const {
    return load_floats<run>(of, int(strip_.image), strip_.channel, strip_.count > 0);
  }

  __forceinline__ float result_of(const Loaded& loaded, float distance, int i) const {
    constexpr NormPassShape shape = Shape;
    const auto of = [i](const Bits<Values::bytes>& bits) { return Values::of(bits).at[i]; };
    const float scale = shape.has_scale != 0 ? scales_.at[i] : 1;
    float z = distance * scale + shifts_.at[i];
    if (shape.has_addend != 0)
      z += of(loaded.addend) * (shape.has_addend_scale != 0 ? addend_scales_.at[i] : 1);
    if (shape.has_preactivation != 0) z = of(loaded.preactivation);
    float factor = dys > 0 ? of(loaded.dys[0]) : 1;
    if (dys > 1) factor += of(loaded.dys[1]);
    if (shape.has_gate != 0) factor *= gates_.at[i];
    if (shape.has_offset != 0) factor += offsets_.at[i];
    if (shape.is_gradient == 0)
      return factor *
             activate<Element>(static_cast<Activation>(shape.activation), arguments_.slope, z);
    const float gradient = gradient_through<Element, Shape.activation>(factor, z, arguments_.slope);
    if (shape.is_input_gradient == 0) return gradient;
    const float scaled = gradient * scale + constants_.at[i];
    return shape.has_x_factor != 0 ? distance * x_factors_.at[i] + scaled : scaled;
  }

  const NormPassArguments& arguments_;
  const Strip<run>& strip_;
  Floats means_;
  Floats scales_;
  Floats shifts_;
  Floats addend_scales_;
  Floats gates_;
  Floats offsets_;
  Floats x_factors_;
  Floats constants_;
};

/// It starts at the end of the image, which the kernel before has left in the L2 cache. The next
/// kernel then finds the start there.
template <class Element, NormPassShape Shape>
void norm_pass(const NormPassArguments& arguments) {
  using Mapper = NormMapper<Element, Shape>;
  constexpr int run = Shape.run;
  constexpr int batch = Shape.batch();
  const Strip<run> strip(arguments.walk, gridDim.x - 1 - blockIdx.x);
  Mapper mapper(arguments, strip);
#pragma unroll 1
  for (int done = 0; done < strip.count; done += batch) {
    typename Mapper::Loaded loaded[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) loaded[i] = mapper.load(done + i);
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (done + i < strip.count) mapper.finish(done + i, loaded[i]);
    }
  }
  if constexpr (Shape.has_sums != 0) {
    struct alignas(8) Pair {
      float sum;
      float products;
    };
    __shared__ Pair rows[run][streaming_threads];
    admit_next_kernel();
#pragma unroll
    for (int i = 0; i < run; ++i)
      rows[i][threadIdx.x] = {mapper.sums.sums[i], mapper.sums.products[i]};
    add_over_strips(rows, arguments.walk, strip, [&](int channel, const Moments& total) {
      arguments.moments.at(strip.image, channel, strip.slice) = total;
    });
  }
}

}  // namespace faltung::cuda
