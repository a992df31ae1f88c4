#include "problem/streaming.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "problem/block.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/overlap.hpp"
#include "problem/validation.hpp"

namespace faltung {
namespace {

// Kernels count channels, and the offsets within a filter, in ints.
constexpr std::int64_t most_streamed_int = std::numeric_limits<int>::max() / 2;

class StreamingTable {
 public:
  void operator()(const Normalization& norm) {
    add_image("x", norm.x);
    check_groups(norm.groups, norm.x.shape[1]);
    if (!(norm.epsilon >= 0)) reject("epsilon is {}, expected 0 or more", norm.epsilon);
    Options options{.activation = norm.activation, .slope = norm.slope};
    resolve_operations(Pass::forward, options);
    add_coefficients("the scale", norm.scale, norm.x.shape);
    add_coefficients("the shift", norm.shift, norm.x.shape);
    add_image("y", norm.y, true);
    expect_tensor("y", norm.y, norm.x.dtype, norm.x.shape);
  }

  void operator()(const ImageMean& mean) {
    add_image("x", mean.x);
    add_image("y", mean.y, true);
    Dims shape = mean.x.shape;
    for (int axis = 2; axis < shape.size(); ++axis) shape[axis] = 1;
    expect_tensor("y", mean.y, mean.x.dtype, shape);
  }

  void operator()(const ChannelNorm& norm) {
    add_image("x", norm.x);
    PixelNorm checked = norm.norm;
    resolve_norm(checked, norm.x.shape[1]);
    if (checked.kind == NormKind::none) reject("norm is none, expected one of layer, rms and l2");
    Options options{.activation = norm.activation, .slope = norm.slope};
    resolve_operations(Pass::forward, options);
    add_coefficients("the scale", norm.scale, norm.x.shape, 1);
    add_coefficients("the shift", norm.shift, norm.x.shape, 1);
    add_image("y", norm.y, true);
    expect_tensor("y", norm.y, norm.x.dtype, norm.x.shape);
  }

  void operator()(const ImageStatistics& statistics) {
    add_image("x", statistics.x);
    const Dims& x = statistics.x.shape;
    check_groups(statistics.groups, x[1]);
    const std::int64_t count = statistics.groups == 0 ? x[1] : x[0] * statistics.groups;
    for (const char* name : {"the means", "the variances"}) add_floats(name, count, true);
  }

  void operator()(const ImageMap& map) {
    add("x", map.x, 3, Dims::capacity);
    Options options{.prologue = map.prologue};
    resolve_operations(Pass::forward, options);
    const Dims image = resolve_image(map.x, map.x2, options.prologue);
    if (map.x2) add("x2", *map.x2, 3, Dims::capacity);
    add_coefficients("the scale", map.scale, image);
    add_coefficients("the shift", map.shift, image);
    if (map.addends.size() > ImageMap::most_addends)
      reject("got {} addends, expected at most {}", map.addends.size(), ImageMap::most_addends);
    for (const auto& [desc, factor] : map.addends) {
      add("an addend", desc, 3, Dims::capacity);
      expect_tensor("an addend", desc, map.x.dtype, map.y.shape);
      if (!std::isfinite(factor)) reject("an addend's factor is {}, expected a finite one", factor);
    }
    add("y", map.y, image.size(), image.size(), true);
    expect_tensor("y", map.y, map.x.dtype, padded_shape(map, image));
    if (overlaps_itself(map.y) || !is_streamable(map.y.shape)) {
      reject(
          "y has shape {} and strides {}, expected an address for each element, and fewer than "
          "2^30 "
          "pixels, and channels in all samples",
          to_string(map.y.shape), to_string(map.y.strides));
    }
  }

  void operator()(const NormPass& pass) {
    using enum NormPass::Slot;
    const auto& given = pass.operands;
    if (!given[x] || (!given[y] && !given[sum]))
      reject("a norm's pass lacks x or a result, expected x, and y or the sums");
    if (pass.result > NormPass::Result::input_gradient)
      reject("the result is number {}, expected one of three", int(pass.result));
    Options options{.activation = pass.activation, .slope = pass.slope};
    resolve_operations(Pass::forward, options);
    expect_pair("a sum and a product_sum", given[sum], given[product_sum]);
    const auto expect_with = [&](NormPass::Slot slot, bool is_met, std::string_view what) {
      if (given[slot] && !is_met)
        reject("got {}, expected it only with {}", NormPass::slot_names[slot], what);
    };
    expect_with(dy2, given[dy].has_value(), "dy");
    expect_with(addend_scale, given[addend].has_value(), "an addend");
    expect_with(preactivation, pass.result != NormPass::Result::activation, "a gradient");
    for (const auto slot : {x_factor, constant})
      expect_with(slot, pass.result == NormPass::Result::input_gradient, "the input's gradient");
    for (std::size_t slot = 0; slot < NormPass::slots; ++slot) {
      if (const std::optional<TensorDesc>& desc = given[slot])
        add_to_norm_pass(NormPass::Slot(slot), *desc);
    }
  }

  void operator()(const NormTable& table) {
    const std::int64_t row = checked_row_of(table.shape, table.groups);
    if (!(table.epsilon >= 0)) reject("epsilon is {}, expected 0 or more", table.epsilon);
    for (const char* name : {"the means", "the variances"})
      add_floats(name, table.groups == 0 ? row : table.shape[0] * table.groups);
    add_coefficients("the weight", table.weight, table.shape, table.groups == 0 ? 1 : 2);
    add_coefficients("the bias", table.bias, table.shape, table.groups == 0 ? 1 : 2);
    add_floats("the table", NormTable::rows * row, true);
  }

  void operator()(const NormGradientTerms& terms) {
    const std::int64_t row = checked_row_of(terms.shape, terms.groups);
    for (const char* name : {"the sums", "the product sums"}) add_floats(name, row);
    add_floats("the table", NormTable::rows * row);
    for (const char* name : {"the weight's gradient", "the bias's gradient"})
      add_floats(name, terms.adds_samples ? terms.shape[1] : row, true);
    for (const char* name : {"x_factor", "constant"}) add_floats(name, row, true);
  }

  void operator()(const LayerNormGradient& gradient) {
    add_image("x", gradient.x);
    const Dims& shape = gradient.x.shape;
    if (shape[1] > LayerNormGradient::most_channels)
      reject("x has {} channels, expected at most {}", shape[1], LayerNormGradient::most_channels);
    PixelNorm checked{NormKind::layer, gradient.epsilon};
    resolve_norm(checked, shape[1]);
    add_image("dy", gradient.dy);
    expect_tensor("dy", gradient.dy, gradient.x.dtype, shape);
    add_coefficients("the scale", gradient.scale, shape, 1);
    for (const char* name : {"the scale's gradient", "the shift's gradient"})
      add_floats(name, shape[1], true);
    add_image("dx", gradient.dx, true);
    expect_tensor("dx", gradient.dx, gradient.x.dtype, shape);
  }

  void operator()(const std::vector<Folding>& foldings) {
    for (const Folding& folding : foldings) add_folding(folding);
  }

  std::vector<StreamingOperand> operands;

 private:
  static void check_groups(std::int64_t groups, std::int64_t channels) {
    if (groups < 0 || (groups > 0 && channels % groups != 0))
      reject("groups is {}, expected 0 or a divisor of the {} channels of x", groups, channels);
  }

  // The length of a row of a NormTable.
  static std::int64_t checked_row_of(const Dims& shape, std::int64_t groups) {
    if (shape.size() < 3 || std::ranges::min(shape) < 1 ||
        double(shape[0]) * double(shape[1]) > most_streamed_int)
      reject(
          "the shape is {}, expected 3 to 5 sizes from 1 on, and fewer than 2^30 channels in all "
          "samples",
          to_string(shape));
    check_groups(groups, shape[1]);
    return groups == 0 ? shape[1] : shape[0] * shape[1];
  }

  void add_floats(std::string_view name, std::int64_t count, bool is_written = false) {
    add(name, {DType::f32, count, 1, sizeof(float)}, 1, 1, is_written);
  }

  // x comes first.
  void add_to_norm_pass(NormPass::Slot slot, TensorDesc desc) {
    const std::string_view name = NormPass::slot_names[slot];
    if (slot >= NormPass::mean && slot != NormPass::y) {
      check_channel_floats(name, desc, operands.front().desc.shape);
      return add(name, desc, 1, 2, slot >= NormPass::sum);
    }
    if (slot == NormPass::dy || slot == NormPass::dy2) {
      add(name, desc, 3, Dims::capacity);
      if (pixel_pitch_of(desc) == 0) {
        reject("{} ({}) has strides {}, expected nhwc with one distance between all pixels", name,
               to_string(desc.shape), to_string(desc.strides));
      }
    } else {
      add_image(name, desc, slot == NormPass::y);
    }
    expect_tensor(name, desc, operands.front().desc.dtype, operands.front().desc.shape);
  }

  static Dims padded_shape(const ImageMap& map, Dims image) {
    Dims before = map.padding;
    spell_out("padding", before, image.size() - 2, 0);
    const PaddingMode mode = map.prologue.padding_mode;
    if (mode == PaddingMode::zeros) {
      if (std::ranges::max(before) == 0) return image;
      reject("padding is {}, expected 0 without a padding mode", to_string(map.padding));
    }
    Dims after = before;
    for (int axis = 0; axis < after.size(); ++axis)
      after[axis] = map.y.shape[axis + 2] - image[axis + 2] - before[axis];
    check_padding(mode, image, before, after);
    for (int axis = 2; axis < image.size(); ++axis) image[axis] = map.y.shape[axis];
    return image;
  }

  void add(std::string_view name, TensorDesc desc, int least_rank, int most_rank,
           bool is_written = false) {
    check_tensor(name, desc, least_rank, most_rank);
    if (desc.dtype == DType::f64) reject("{} has type f64, expected f32, f16 or bf16", name);
    if (desc.element_count() == 0)
      reject("{} has shape {}, expected elements", name, to_string(desc.shape));
    operands.push_back({name, desc, is_written});
  }

  void add_image(std::string_view name, const TensorDesc& desc, bool is_written = false) {
    add(name, desc, 3, Dims::capacity, is_written);
    expect_packed_nhwc(name, desc);
    if (desc.shape[0] * desc.shape[1] > most_streamed_int) {
      reject("{} has shape {}, expected fewer than 2^30 channels in all samples", name,
             to_string(desc.shape));
    }
  }

  void add_coefficients(std::string_view name, const std::optional<TensorDesc>& desc,
                        const Dims& image, int most_rank = 2) {
    if (!desc) return;
    add(name, *desc, 1, most_rank);
    if (desc->shape != Dims(image[1]) && desc->shape != Dims{image[0], image[1]}) {
      reject("{0} has shape {1}, expected {2} or {3}x{2}", name, to_string(desc->shape), image[1],
             image[0]);
    }
  }

  void add_filter(std::string_view name, const TensorDesc& desc, bool is_written) {
    add(name, desc, 3, Dims::capacity, is_written);
    const Reach reach = reach_of(desc);
    if (std::max(desc.element_count(), reach.end - reach.begin) > most_streamed_int)
      reject("{} has shape {}, expected fewer than 2^30 elements", name, to_string(desc.shape));
  }

  void add_term(const ChannelTerm& term, std::int64_t channels) {
    if (term.kind > ChannelTerm::Kind::divide_by_root)
      reject("a term's kind is number {}, expected one of five", int(term.kind));
    if (!term.values) return;
    add("a term", *term.values, 1, 1);
    const std::int64_t count = term.values->shape[0];
    if (count != 1 &&
        *term.values != TensorDesc{term.values->dtype, channels, 1, term.values->alignment}) {
      reject("a term has {} values with a stride of {}, expected 1 value or {} packed ones", count,
             term.values->strides[0], channels);
    }
  }

  static Dims folded_shape(const Folding& folding) {
    Dims shape = folding.w.shape;
    Dims upsample = folding.upsample;
    spell_out("upsample", upsample, shape.size() - 2, 1);
    if (std::ranges::max(upsample) == 1) return shape;
    if (folding.is_transposed || folding.groups != 1)
      reject("upsample is {}, expected 1 with groups or a transposed filter", to_string(upsample));
    std::swap(shape[0], shape[1]);
    for (int axis = 0; axis < upsample.size(); ++axis) shape[axis + 2] += upsample[axis] - 1;
    return shape;
  }

  void add_folding(const Folding& folding) {
    add_filter("w", folding.w, false);
    const Dims& w = folding.w.shape;
    if (folding.groups < 1 || w[0] % folding.groups != 0)
      reject("groups is {}, expected a divisor of the first axis of w ({})", folding.groups, w[0]);
    if (folding.terms.size() > Folding::most_terms)
      reject("got {} terms, expected at most {}", folding.terms.size(), Folding::most_terms);
    const std::int64_t channels = folding.is_transposed ? w[1] * folding.groups : w[0];
    for (const ChannelTerm& term : folding.terms) add_term(term, channels);
    const TensorDesc& folded = folding.folded;
    const auto add_bias = [&](DType of_filter) {
      const DType type = folding.has_wide_bias ? DType::f32 : of_filter;
      add("the folded bias", {type, channels, 1, int(size_of(type))}, 1, 1, true);
    };
    if (folding.leaves_filter) {
      add("the scale", folded, 1, 1, true);
      expect_tensor("the scale", folded, DType::f32, channels);
      if (!is_packed(folded, Layout::nchw) || folded_shape(folding) != w)
        reject("got a scale with gaps or an upsampling, expected neither when the filter is left");
      return add_bias(folding.w.dtype);
    }
    add_filter("the folded filter", folded, true);
    expect_tensor("the folded filter", folded, folded.dtype, folded_shape(folding));
    if (overlaps_itself(folded)) {
      reject("the folded filter has strides {}, expected an address for each element",
             to_string(folded.strides));
    }
    add_bias(folded.dtype);
  }
};

}  // namespace

bool is_streamable(const Dims& image) {
  double pixels = 1;
  for (int axis = 2; axis < image.size(); ++axis) pixels *= double(image[axis]);
  return std::max(pixels, double(image[0]) * double(image[1])) <= double{most_streamed_int};
}

std::int64_t pixel_pitch_of(const TensorDesc& image) {
  const std::int64_t channels = image.shape[1];
  if (channels > 1 && image.strides[1] != 1) return 0;
  std::int64_t pitch = 0;
  std::int64_t pixels = 1;
  for (int axis = image.shape.size() - 1; axis >= 0; --axis) {
    if (axis == 1 || image.shape[axis] == 1) continue;
    if (pixels == 1) pitch = image.strides[axis];
    if (pitch < channels || pitch > most_streamed_int ||
        image.strides[axis] != checked_mul(pitch, pixels)) {
      return 0;
    }
    pixels *= image.shape[axis];
  }
  return pixels == 1 ? channels : pitch;
}

std::vector<StreamingOperand> checked_operands_of(const StreamingOp& op) {
  StreamingTable table;
  std::visit(table, op);
  return std::move(table.operands);
}

}  // namespace faltung
