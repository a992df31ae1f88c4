#include "cpu/algorithms/lowering.hpp"

#include "cpu/tiling/correlation.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"

namespace faltung::cpu {
namespace {

IndexSpace single_axis(Index extent, Index stride) {
  IndexSpace space;
  space.append({extent, stride});
  return space;
}

// One phase of a correlation as three matrices: patches * filter = result.
class PhaseViews {
 public:
  PhaseViews(const Correlation& correlation, Index phase_number, bool channels_last)
      : correlation_(correlation),
        numbers_(correlation.phase_numbers(phase_number)),
        channels_last_(channels_last) {}

  MatrixView patches() const {
    const Volume& image = correlation_.shapes.image;
    MatrixView view;
    std::array<bool, axis_count> padded{};
    for (const Axis axis : spatial_axes) {
      const CorrelationAxis& along = correlation_.along(axis);
      const Index start = phase(axis).start;
      const Index reach = (results(axis) - 1) * along.image_step +
                          std::max<Index>(phase(axis).taps - 1, 0) * along.tap_step;
      padded[axis] = start < 0 || start + reach >= image.size[axis];
      view.origin.offset += start * image.stride[axis];
      if (padded[axis]) {
        view.origin.coordinates[axis - z_axis] = start;
        view.limits[axis - z_axis] = image.size[axis];
      }
    }
    const auto moving = [&](Axis axis, Index extent, Index step) {
      return ViewAxis{extent, step * image.stride[axis], axis - z_axis, padded[axis] ? step : 0};
    };
    view.rows = pixel_space(image, [&](Axis axis) {
      return moving(axis, results(axis), correlation_.along(axis).image_step);
    });
    view.columns = patch_space(image, [&](Axis axis) {
      return moving(axis, phase(axis).taps, correlation_.along(axis).tap_step);
    });
    view.group_stride = image.stride[group_axis];
    return view;
  }

  MatrixView filter() const {
    const Volume& filter = correlation_.shapes.filter;
    MatrixView view;
    view.origin.offset = correlation_.filter_origin;
    view.rows = patch_space(filter, [&](Axis axis) {
      view.origin.offset += phase(axis).first_tap * filter.stride[axis];
      return ViewAxis{phase(axis).taps, correlation_.along(axis).filter_step * filter.stride[axis]};
    });
    view.columns = single_axis(filter.size[outer_axis], filter.stride[outer_axis]);
    view.group_stride = filter.stride[group_axis];
    return view;
  }

  MatrixView result() const {
    const Volume& result = correlation_.shapes.result;
    MatrixView view;
    view.rows = pixel_space(result, [&](Axis axis) {
      view.origin.offset += numbers_[axis] * result.stride[axis];
      return ViewAxis{results(axis), correlation_.along(axis).period * result.stride[axis]};
    });
    view.columns = single_axis(result.size[channel_axis], result.stride[channel_axis]);
    view.group_stride = result.stride[group_axis];
    return view;
  }

 private:
  const Phase& phase(Axis axis) const { return correlation_.along(axis).phases[numbers_[axis]]; }
  Index results(Axis axis) const {
    return ceil_div(correlation_.shapes.result.size[axis] - numbers_[axis],
                    correlation_.along(axis).period);
  }

  template <class MakeAxis>
  static IndexSpace pixel_space(const Volume& volume, const MakeAxis& make_axis) {
    IndexSpace space = single_axis(volume.size[outer_axis], volume.stride[outer_axis]);
    for (const Axis axis : spatial_axes) space.append(make_axis(axis));
    return space;
  }

  // Channels and taps, ordered so that the image is read along memory.
  template <class MakeAxis>
  IndexSpace patch_space(const Volume& volume, const MakeAxis& make_axis) const {
    const ViewAxis channels{volume.size[channel_axis], volume.stride[channel_axis]};
    IndexSpace space;
    if (!channels_last_) space.append(channels);
    for (const Axis axis : spatial_axes) space.append(make_axis(axis));
    if (channels_last_) space.append(channels);
    return space;
  }

  const Correlation& correlation_;
  Coordinates numbers_;
  bool channels_last_;
};

}  // namespace

bool scatters_patches(const Problem& problem) {
  // A bias goes with one side of a product, and here the channels share theirs with the taps.
  if (problem.pass() != Pass::backward_data || problem.bias()) return false;
  return std::ranges::all_of(geometry_of(problem).axes, [](const SpatialAxis& axis) {
    return axis.pad == 0 && (axis.dilation == 1 || axis.taps == 1) &&
           (axis.stride == axis.taps || axis.out == 1) && axis.in % axis.taps == 0 &&
           axis.in / axis.taps == axis.out;
  });
}

std::vector<Product> lower_to_products(const Problem& problem) {
  const bool scatters = scatters_patches(problem);
  const Correlation correlation(problem, problem.pass() == Pass::backward_data && !scatters);
  const bool channels_last =
      nearest_layout(correlation.from_dy ? problem.y() : problem.x()) == Layout::nhwc;
  const std::optional<Volume>& bias = correlation.shapes.bias;
  std::vector<Product> products(correlation.phase_count());
  for (Index number = 0; Product& product : products) {
    const PhaseViews views(correlation, number++, channels_last);
    product = {views.patches(),          views.filter(), views.result(),
               problem.options().groups, false,          bias ? bias->stride[channel_axis] : 0,
               correlation.epilogue};
    if (scatters) {
      product.right = product.right.transposed();
      std::swap(product.left, product.out);
    } else if (problem.pass() == Pass::backward_filter) {
      product.left = product.left.transposed();
      std::swap(product.right, product.out);
    }
  }
  return products;
}

}  // namespace faltung::cpu
