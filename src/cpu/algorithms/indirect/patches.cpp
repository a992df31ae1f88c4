#include "cpu/algorithms/indirect/patches.hpp"

namespace faltung::cpu {
namespace {

constexpr Index most_gathered_channels = 4;
// With fewer, the copies take as long as the multiplies.
constexpr Index least_results = 16;

bool has_channels_last(const Volume& image) {
  const Index channels = image.size[channel_axis];
  return image.stride[x_axis] == channels && (channels == 1 || image.stride[channel_axis] == 1);
}

}  // namespace

bool gathers_patches(const Correlation& correlation) {
  const auto& [image, filter, result, bias] = correlation.shapes;
  const CorrelationAxis& along = correlation.along(x_axis);
  const Index channels = image.size[channel_axis];
  const Index taps = filter.size[x_axis];
  const double terms =
      double(filter.size[z_axis]) * double(filter.size[y_axis]) * double(taps) * double(channels);
  // A larger step would copy pixels that no tap meets.
  const bool is_dense = taps > 1 && along.tap_step == 1 && along.image_step <= taps;
  return correlation.dtype == DType::f32 && correlation.pass != Pass::backward_filter &&
         correlation.phase_count() == 1 && correlation.padding_mode == PaddingMode::zeros &&
         is_dense && terms <= most_chain && channels <= most_gathered_channels &&
         result.size[channel_axis] >= least_results &&
         (has_channels_last(image) || image.stride[x_axis] == 1) && has_plain_results(correlation);
}

Patches::Patches(const Correlation& correlation, Index most_pixels, Ledger& own) {
  const Volume& image = correlation.shapes.image;
  const PhaseGrid grid(correlation, 0);
  const Index channels = image.size[channel_axis];
  const Index taps = grid.phases[x_axis].taps;
  pixel_floats_ = has_channels_last(image) ? channels : 1;
  planes_ = channels / pixel_floats_;
  span_ = taps * pixel_floats_;
  step_ = correlation.along(x_axis).image_step * pixel_floats_;
  const Index most_pieces = std::min(most_pixels, most_pixels / grid.results[x_axis] + 2);
  const Index floats = most_pixels * step_ + most_pieces * span_;
  pitch_ = pitch_bytes(floats * Index{sizeof(float)}) / Index{sizeof(float)};
  for (Index tap = 0; tap < grid.taps; ++tap) {
    for (Index channel = 0; channel < channels; ++channel) {
      const Index row = tap / taps * planes_ + channel / pixel_floats_;
      offsets_.push_back(row * pitch_ + tap % taps * pixel_floats_ + channel % pixel_floats_);
    }
  }
  const Index rows = grid.taps / taps * planes_;
  rows_ = own.reserve(double(rows * pitch_), sizeof(float));
}

void Patches::gather(const PixelLister& lister, const Coordinates& place,
                     std::span<const float*> table, Index& used, void* scratch) const {
  const Volume& image = lister.parties.image;
  const auto& phases = lister.grid.phases;
  const Index count = (std::ssize(table) - 1) * step_ + span_;
  const Index first = phases[x_axis].start * pixel_floats_ + place[x_axis] * step_;
  const Index begin = std::clamp<Index>(-first, 0, count);
  const Index end = std::clamp(image.size[x_axis] * pixel_floats_ - first, begin, count);
  float* to = rows_.in(scratch).as<float>() + std::exchange(used, used + count);
  for (const float* patch = to; const float*& entry : table)
    entry = std::exchange(patch, patch + step_);
  for (Index z = 0; z < phases[z_axis].taps; ++z) {
    for (Index y = 0; y < phases[y_axis].taps; ++y) {
      const float* const row = lister.image_row(place, z, y);
      const Index copied = row == nullptr ? 0 : end - begin;
      for (Index plane = 0; plane < planes_; ++plane, to += pitch_) {
        std::fill_n(to, begin, 0.0F);
        if (copied > 0)
          std::copy_n(row + plane * image.stride[channel_axis] + first + begin, copied, to + begin);
        std::fill(to + begin + copied, to + count, 0.0F);
      }
    }
  }
}

}  // namespace faltung::cpu
