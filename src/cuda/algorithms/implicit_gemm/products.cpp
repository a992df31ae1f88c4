#include "cuda/algorithms/implicit_gemm/products.hpp"

#include <algorithm>
#include <cstdlib>

#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

unsigned wrapped(Index offset) { return static_cast<unsigned>(offset); }

// Neighbouring numbers are then neighbours in the image.
void sort_digits(GemmIndex& index) {
  std::ranges::stable_sort(index.digits, {}, [](const GemmDigit& digit) {
    return std::pair(digit.extent.value == 1, std::abs(Index{int(digit.step.image)}));
  });
}

// `first` has the first output on each axis.
GemmArguments product_of(const Correlation& c, const std::array<int, 3>& first) {
  const Strides& in = c.in.image.strides;
  const Strides& out = c.out.image.strides;
  const Strides& filter = c.filter.strides;
  GemmArguments product{};
  GemmIndex pixels{.digits = {}, .origin = {}, .count = 1};
  GemmIndex taps{.digits = {}, .origin = {.other = wrapped(c.filter.origin)}, .count = 1};
  set_digit(pixels, 3, c.out.image.batch, in.outer, out.outer);
  set_digit(taps, 3, c.fan_in, in.channel, filter.channel);
  for (int axis = 0; axis < 3; ++axis) {
    const int phases = c.axes.at(axis).upsample;
    const Window window = c.window(axis, phases, 1);
    const Phase phase = window.phase(first.at(axis));
    const int digit = 2 - axis;
    set_digit(pixels, digit, ceil_div(c.out.image.space[axis] - first.at(axis), phases),
              in.space[axis] * window.stride, out.space[axis] * phases);
    set_digit(taps, digit, phase.taps, in.space[axis] * phase.input_step,
              filter.space[axis] * phase.tap_step);
    pixels.digits[digit].step.space[axis] = window.stride;
    taps.digits[digit].step.space[axis] = phase.input_step;
    const int start = phase.first_input - (c.pads.at(axis) + window.lead) / phases;
    taps.origin.space[axis] = start;
    taps.origin.image += wrapped(in.space[axis] * start);
    taps.origin.other += wrapped(filter.space[axis] * phase.first_tap);
    pixels.origin.other += wrapped(out.space[axis] * first.at(axis));
    product.space[axis] = c.in.image.space[axis];
  }
  sort_digits(pixels);
  sort_digits(taps);
  product.rows = c.is_gradient() ? taps : pixels;
  product.terms = c.is_gradient() ? pixels : taps;
  product.columns = divisor_of(c.fan_out);
  product.groups = divisor_of(c.groups);
  product.column_strides = {0, wrapped(filter.outer), wrapped(out.channel), wrapped(c.bias_stride)};
  product.group_strides = {wrapped(in.channel * c.fan_in), wrapped(c.filter.group_stride),
                           wrapped(out.channel * c.fan_out), wrapped(c.bias_stride * c.fan_out)};
  if (c.is_gradient()) {
    for (GemmStrides* strides : {&product.column_strides, &product.group_strides})
      std::swap(strides->second, strides->out);
  }
  product.column_places.count = 1;
  set_digit(product.column_places, 0, c.fan_out, product.column_strides.second, 0);
  product.epilogue = c.epilogue;
  return product;
}

bool meets_padding(const GemmArguments& product, int axis) {
  const Index first = product.rows.origin.space[axis] + product.terms.origin.space[axis];
  Index last = first;
  for (const GemmIndex* index : {&product.rows, &product.terms}) {
    for (const GemmDigit& digit : index->digits)
      last += Index{digit.extent.value - 1} * digit.step.space[axis];
  }
  return first < 0 || last >= product.space[axis];
}

// The offset of one row or term, from that of the first.
unsigned offset_in(const GemmIndex& index, unsigned number, unsigned GemmPlace::* tensor) {
  unsigned offset = 0;
  for (const GemmDigit& digit : index.digits) {
    offset += number % digit.extent.value * digit.step.*tensor;
    number /= digit.extent.value;
  }
  return offset;
}

}  // namespace

void set_digit(GemmIndex& index, int digit, int extent, Index image_step, Index other_step) {
  index.digits[digit] = {divisor_of(std::max(extent, 1)),
                         {wrapped(image_step), wrapped(other_step)}};
  index.count *= extent;
}

const GemmArguments& longest_of(const std::vector<GemmArguments>& products) {
  return *std::ranges::max_element(products, {}, [](const auto& one) { return one.terms.count; });
}

std::vector<GemmArguments> products_of(const Correlation& c) {
  const auto phases = [&](int axis) {
    return std::min(c.axes.at(axis).upsample, c.out.image.space[axis]);
  };
  std::vector<GemmArguments> products;
  for (int z = 0; z < phases(0); ++z) {
    for (int y = 0; y < phases(1); ++y) {
      for (int x = 0; x < phases(2); ++x) products.push_back(product_of(c, {z, y, x}));
    }
  }
  return products;
}

int count_padded_axes(const Correlation& c, const std::vector<GemmArguments>& products) {
  for (int axis = 0; axis < 3; ++axis) {
    const auto is_padded = [&](const GemmArguments& one) {
      return one.terms.count > 0 && meets_padding(one, axis);
    };
    // The first test keeps one kernel for all image sizes.
    if (c.pads.at(axis) > 0 || std::ranges::any_of(products, is_padded)) return 3 - axis;
  }
  return 0;
}

std::array<GemmLoads, 2> choose_loads(const GemmArguments& product, int element_bytes, int depth) {
  const auto choose = [&](const GemmIndex& lines, unsigned GemmPlace::* term_step) {
    const auto sectors_of = [&](unsigned terms) {
      std::array<unsigned, warp_size> sectors{};
      for (unsigned lane = 0; lane < warp_size; ++lane) {
        sectors.at(lane) = (offset_in(lines, lane / terms, &GemmPlace::image) +
                            offset_in(product.terms, lane % terms, term_step)) /
                           (sector_bytes / element_bytes);
      }
      std::ranges::sort(sectors);
      return double(std::ranges::unique(sectors).begin() - sectors.begin());
    };
    const double along_lines = sectors_of(1);
    const double along_terms = sectors_of(depth);
    // Along lines a thread keeps its row, which saves instructions.
    return 1.5 * along_terms < along_lines ? GemmLoads{true, along_terms}
                                           : GemmLoads{false, along_lines};
  };
  return {choose(product.rows, &GemmPlace::image),
          choose(product.column_places, &GemmPlace::other)};
}

}  // namespace faltung::cuda
