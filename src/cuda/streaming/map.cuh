// An ImageMap. A thread keeps its channels, so that it reads their coefficients once.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/gather.cuh"
#include "cuda/streaming/strip.cuh"

namespace faltung::cuda {

template <class Element, MapShape Shape>
class ImageMapper {
  static constexpr int run = Shape.run;
  static constexpr int addends = Shape.addends;
  static constexpr bool is_along_channels = Shape.is_along_channels != 0;
  static constexpr bool is_affine = Shape.prologue.coefficient_bytes != 0;
  using Values = Vector<Element, run>;
  using Real = ComputeType<Element>;

 public:
  struct Loaded {
    Element* to;
    /// The image's, and then the addends'.
    Bits<Values::bytes> runs[1 + addends];
  };

  __forceinline__ ImageMapper(const MapArguments& arguments, const Strip<run>& strip)
      : arguments_(arguments) {
    unsigned image = strip.image;
    at_.channel = is_along_channels ? strip.channel : take(image, arguments.channels);
    at_.image = static_cast<int>(image);
    if constexpr (is_affine) {
      const PrologueArguments& prologue = arguments.prologue;
#pragma unroll
      for (int i = 0; i < run; ++i) {
        const int channel = at_.channel + (is_along_channels ? i : 0);
        if constexpr (sizeof(Element) == 8) {
          scales_[i] = 1;
          shifts_[i] = static_cast<const double*>(
              prologue.shift.data)[channel * prologue.shift.channel_stride];
        } else {
          scales_[i] = read_coefficient(prologue.scale, at_.image, channel, 1);
          shifts_[i] = read_coefficient(prologue.shift, at_.image, channel, 0);
        }
      }
    }
  }

  __forceinline__ Loaded load(unsigned pixel, bool present) const {
    Place at = at_;
    at.space[2] = take(pixel, arguments_.width) * (is_along_channels ? 1 : run);
    at.space[1] = take(pixel, arguments_.height);
    at.space[0] = static_cast<int>(pixel);
    Loaded loaded{static_cast<Element*>(arguments_.y) + offset_at(at, arguments_.y_strides), {}};
#pragma unroll
    for (int i = 0; i < addends; ++i) {
      const MapAddend& addend = arguments_.addends[i];
      loaded.runs[1 + i] = load_global<Values::bytes>(
          static_cast<const Element*>(addend.data) + offset_at(at, addend.strides), present);
    }
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) at.space[axis] -= arguments_.pads[axis];
    const Element* const from =
        gathered_address<Element, Shape.prologue>(arguments_.x, arguments_.prologue, at, present);
    loaded.runs[0] = load_global<Values::bytes>(from, present);
    return loaded;
  }

  __forceinline__ void store(const Loaded& loaded, bool present) const {
    if constexpr (!Shape.prologue.changes_values() && addends == 0) {
      store_global<Values::bytes>(loaded.to, loaded.runs[0], present);
    } else {
      Values values = Values::of(loaded.runs[0]);
#pragma unroll
      for (int i = 0; i < run; ++i) {
        if constexpr (is_affine) values.at[i] = values.at[i] * scales_[i] + shifts_[i];
#pragma unroll
        for (int one = 0; one < addends; ++one)
          values.at[i] +=
              Real(arguments_.addends[one].factor) * Values::of(loaded.runs[1 + one]).at[i];
      }
      store_global<Values::bytes>(
          loaded.to, activated_bits<Shape.prologue.activation>(values, Real(arguments_.slope)),
          present);
    }
  }

 private:
  const MapArguments& arguments_;
  Place at_;
  Real scales_[run];
  Real shifts_[run];
};

template <class Element, MapShape Shape>
void map_image(const MapArguments& arguments) {
  constexpr int batch = Shape.addends == 0 ? 4 : 2;
  using Mapper = ImageMapper<Element, Shape>;
  const Strip<Shape.run> strip(arguments.walk);
  if (strip.count == 0) return;
  const Mapper mapper(arguments, strip);
#pragma unroll 1
  for (int done = 0; done < strip.count; done += batch) {
    typename Mapper::Loaded loaded[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i)
      loaded[i] =
          mapper.load(strip.first_pixel + (done + i) * arguments.walk.rows, done + i < strip.count);
#pragma unroll
    for (int i = 0; i < batch; ++i) mapper.store(loaded[i], done + i < strip.count);
  }
}

}  // namespace faltung::cuda
