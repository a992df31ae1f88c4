// Group norms, means and statistics.
#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/streaming/image_walk.hpp"
#include "cpu/streaming/streaming.hpp"
#include "problem/checked.hpp"

namespace faltung::cpu {
namespace {

// The workspace holds moments by slice, image and channel.
class MomentPass {
 public:
  /// With `has_squares` the sums are of distances from a first value, so that a mean far from zero
  /// costs no accuracy.
  MomentPass(const TensorDesc& x, bool has_squares) : walk_(x), has_squares_(has_squares) {}

  std::size_t workspace_bytes() const {
    return checked_mul(checked_mul(all_channels(), walk_.slices), sizeof(Moments));
  }

  /// Gives the totals, by image and channel.
  Moments* run(const void* x, void* workspace) const {
    auto* const moments = static_cast<Moments*>(workspace);
    walk_.for_each_slice([&](const Slice& slice) {
      sum_slice(slice, x,
                moments + slice.number * all_channels() + slice.image * walk_.channels +
                    slice.channels.first);
    });
    for (Index slice = 1; slice < walk_.slices; ++slice) {
      for (Index at = 0; at < all_channels(); ++at) {
        moments[at].sum += moments[slice * all_channels() + at].sum;
        moments[at].squares += moments[slice * all_channels() + at].squares;
      }
    }
    return moments;
  }

  Index all_channels() const { return walk_.images * walk_.channels; }
  Index pixels() const { return walk_.pixels; }

 private:
  void sum_slice(const Slice& slice, const void* x, Moments* moments) const {
    Floats pivots{};
    Floats sums{};
    Floats squares{};
    const Index length = walk_.run_pixels * slice.channels.count;
    bool needs_pivots = has_squares_;
    walk_.for_each_run(slice, x, nullptr, [&](Pointer from, Pointer copy, Index count) {
      if (std::exchange(needs_pivots, false)) std::copy_n(from.as<float>(), count, pivots.begin());
      // What a short run lacks adds nothing.
      if (copy.address != nullptr)
        std::copy(pivots.begin() + count, pivots.begin() + length, copy.as<float>() + count);
      if (!has_squares_) return kernels_.add_values(from.as<float>(), sums.data(), count);
      kernels_.add_moments(from.as<float>(), pivots.data(), sums.data(), squares.data(), count);
    });
    std::fill_n(moments, slice.channels.count, Moments{});
    for (Index pixel = 0; pixel < walk_.run_pixels; ++pixel) {
      const auto count = double(ceil_div(slice.pixels.count - pixel, walk_.run_pixels));
      for (Index channel = 0; channel < slice.channels.count; ++channel) {
        const Index at = pixel * slice.channels.count + channel;
        const double sum = sums[at] + pivots[at] * count;
        moments[channel].sum += sum;
        moments[channel].squares += squares[at] + pivots[at] * (sum + sums[at]);
      }
    }
  }

  ImageWalk walk_;
  bool has_squares_;
  StreamKernels kernels_ = stream_kernels();
};

class NormalizePass {
 public:
  explicit NormalizePass(const Normalization& norm)
      : walk_(norm.x, team_size()),
        moments_(norm.x, true),
        group_channels_(norm.groups > 0 ? walk_.channels / norm.groups : 0),
        epsilon_(norm.epsilon),
        scale_(coefficients_of(norm.scale)),
        shift_(coefficients_of(norm.shift)),
        function_{.activation = norm.activation, .slope = norm.slope},
        is_gate_(norm.groups == 0 && norm.scale && !norm.shift &&
                 norm.activation == Activation::none) {}

  std::size_t workspace_bytes() const {
    return group_channels_ > 0 ? moments_.workspace_bytes() : 0;
  }

  void operator()(Addresses addresses, void* workspace, Stream /*stream*/) const {
    Moments* const totals = group_channels_ > 0 ? moments_.run(addresses[0], workspace) : nullptr;
    for (Index first = 0; totals != nullptr && first < moments_.all_channels();
         first += group_channels_) {
      make_statistics({totals + first, std::size_t(group_channels_)});
    }
    walk_.for_each_slice([&](const Slice& slice) {
      is_gate_ ? gate_slice(slice, addresses) : normalize_slice(slice, addresses, totals);
    });
  }

 private:
  // Each channel's moments become its group's mean and the inverse of its deviation.
  void make_statistics(std::span<Moments> group) const {
    Moments total;
    for (const Moments& one : group) total = {total.sum + one.sum, total.squares + one.squares};
    const double count = double(group_channels_) * double(walk_.pixels);
    const double mean = total.sum / count;
    const double variance = std::max(total.squares / count - mean * mean, 0.0);
    std::ranges::fill(group, Moments{mean, 1 / std::sqrt(variance + epsilon_)});
  }

  void gate_slice(const Slice& slice, Addresses addresses) const {
    Floats scales{};
    const Index width = slice.channels.count;
    const Index first =
        slice.image * scale_.image_stride + slice.channels.first * scale_.channel_stride;
    visit_element(static_cast<DType>(scale_.type), [&]<class Element>(Element) {
      const Element* const given = static_cast<const Element*>(addresses[1]) + first;
      for (Index at = 0; at < width; ++at) scales[at] = float(given[at * scale_.channel_stride]);
    });
    for (Index pixel = 1; pixel < walk_.run_pixels; ++pixel)
      std::copy_n(scales.begin(), width, scales.begin() + pixel * width);
    walk_.for_each_run(
        slice, addresses.front(), addresses.back(), [&](Pointer x, Pointer y, Index count) {
          kernels_.multiply_values(x.as<float>(), scales.data(), y.as<float>(), count);
        });
  }

  void normalize_slice(const Slice& slice, Addresses addresses, const Moments* statistics) const {
    Floats means{};
    Floats scales{};
    Floats shifts{};
    const Index width = slice.channels.count;
    for (Index at = 0; at < width; ++at) {
      const Index channel = slice.channels.first + at;
      const auto read = [&](const Coefficients& of, const void* data, float fallback) {
        const Index offset = slice.image * of.image_stride + channel * of.channel_stride;
        return read_stored(data, of.type, offset, fallback);
      };
      const auto [mean, factor] = statistics == nullptr
                                      ? Moments{0, 1}
                                      : statistics[slice.image * walk_.channels + channel];
      means[at] = float(mean);
      scales[at] = float(factor * read(scale_, addresses[1], 1));
      shifts[at] = read(shift_, addresses[addresses.size() - 2], 0);
    }
    for (Index pixel = 1; pixel < walk_.run_pixels; ++pixel) {
      for (Floats* all : {&means, &scales, &shifts})
        std::copy_n(all->begin(), width, all->begin() + pixel * width);
    }
    walk_.for_each_run(
        slice, addresses.front(), addresses.back(), [&](Pointer x, Pointer y, Index count) {
          kernels_.map({x, y, function_, ImageWalk::pointer_to(means),
                        ImageWalk::pointer_to(scales), ImageWalk::pointer_to(shifts)},
                       count);
        });
  }

  ImageWalk walk_;
  MomentPass moments_;
  Index group_channels_;
  double epsilon_;
  Coefficients scale_;
  Coefficients shift_;
  Epilogue function_;
  bool is_gate_;
  StreamKernels kernels_ = stream_kernels();
};

}  // namespace

StreamingPass plan_pass(const Normalization& norm) {
  const NormalizePass pass(norm);
  return {pass.workspace_bytes(), pass};
}

StreamingPass plan_pass(const ImageStatistics& statistics) {
  const MomentPass moments(statistics.x, true);
  const Index images = statistics.x.shape[0];
  const Index channels = statistics.x.shape[1];
  // A result's moments, and the steps from one result and from one of its moments to the next.
  const Loop terms = statistics.groups == 0
                         ? Loop{images, 1, channels}
                         : Loop{channels / statistics.groups, channels / statistics.groups, 1};
  return {moments.workspace_bytes(),
          [moments, terms](Addresses addresses, void* workspace, Stream /*stream*/) {
            const Moments* const totals = moments.run(addresses[0], workspace);
            const double count = double(terms.count) * double(moments.pixels());
            for (Index at = 0; at < moments.all_channels() / terms.count; ++at) {
              Moments total;
              for (Index term = 0; term < terms.count; ++term) {
                const Moments& one = totals[at * terms.from + term * terms.to];
                total = {total.sum + one.sum, total.squares + one.squares};
              }
              const double mean = total.sum / count;
              static_cast<float*>(const_cast<void*>(addresses[1]))[at] = float(mean);
              static_cast<float*>(const_cast<void*>(addresses[2]))[at] =
                  float(std::max(total.squares / count - mean * mean, 0.0));
            }
          }};
}

StreamingPass plan_pass(const ImageMean& mean) {
  const MomentPass moments(mean.x, false);
  return {moments.workspace_bytes(),
          [moments, dtype = mean.y.dtype](Addresses addresses, void* workspace, Stream /*stream*/) {
            const Moments* const totals = moments.run(addresses[0], workspace);
            visit_element(dtype, [&]<class Element>(Element) {
              auto* const means = static_cast<Element*>(const_cast<void*>(addresses[1]));
              for (Index at = 0; at < moments.all_channels(); ++at)
                means[at] = narrow_to<Element>(totals[at].sum / double(moments.pixels()));
            });
          }};
}

}  // namespace faltung::cpu
