#include "problem/importers/onednn_terms.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "problem/text.hpp"

namespace faltung {
namespace {

constexpr std::string_view digits = "0123456789";
// Keeps every product of two values inside 64 bits.
constexpr std::int64_t most_value = (std::int64_t{1} << 31) - 1;

using Values = std::map<std::string, std::int64_t, std::less<>>;

struct Axis {
  std::int64_t in;
  std::int64_t taps;
  std::int64_t out;
  std::int64_t stride;
  std::int64_t gaps;  // Between taps: one less than the dilation.
  std::optional<std::int64_t> pad;

  std::int64_t span() const { return (taps - 1) * (gaps + 1) + 1; }
  bool in_use() const { return in + taps + out + gaps > 0 || stride != 1 || pad.value_or(0) > 0; }
};

bool is_key(std::string_view key) {
  if (key == "g" || key == "mb" || key == "ic" || key == "oc") return true;
  return key.size() == 2 && std::string_view("ikospd").find(key[0]) != std::string_view::npos &&
         std::string_view("dhw").find(key[1]) != std::string_view::npos;
}

std::int64_t value_or(const Values& values, std::string_view key, std::int64_t fallback) {
  const auto found = values.find(key);
  return found == values.end() ? fallback : found->second;
}

// Reads keys and numbers up to the name, which it leaves in `rest`.
Values read_values(std::string_view& rest) {
  Values values;
  while (!rest.empty() && rest.front() != 'n') {
    const std::string_view key = rest.substr(0, rest.find_first_of(digits));
    if (!is_key(key) || key.size() == rest.size()) {
      reject("got {}, expected a benchdnn key and its number, such as ih56", quote(rest));
    }
    rest.remove_prefix(key.size());
    const std::string_view number = rest.substr(0, rest.find_first_not_of(digits));
    const std::int64_t value = parse_integer(key, number);
    if (value > most_value) reject("{} is {}, expected at most {}", key, value, most_value);
    values[std::string(key)] = value;
    rest.remove_prefix(number.size());
    if (rest.starts_with('_')) rest.remove_prefix(1);
  }
  return values;
}

std::vector<Axis> axes_of(const Values& values) {
  const auto axis = [&](char name) {
    const auto get = [&](char key, int fallback) {
      return value_or(values, std::string{key, name}, fallback);
    };
    return Axis{get('i', 0), get('k', 0),
                get('o', 0), get('s', 1),
                get('d', 0), get('p', -1) < 0 ? std::nullopt : std::optional(get('p', 0))};
  };
  const Axis d = axis('d');
  const Axis h = axis('h');
  const Axis w = axis('w');
  if (d.in_use() && h.in_use() != w.in_use()) {
    reject("the descriptor has a depth and one of height and width, expected both or neither");
  }
  if (d.in_use()) return h.in_use() ? std::vector{d, h, w} : std::vector{d, d, d};
  if (h.in_use()) return {h, w.in_use() ? w : h};
  if (!w.in_use()) reject("the descriptor has no spatial axis, expected keys such as ih and kh");
  return {w};
}

// Gives it its output size and its padding before. A transposed axis becomes the one that it
// reverses.
Axis resolved(Axis axis, bool is_transposed) {
  if (axis.in == 0 || axis.taps == 0 || axis.stride == 0) {
    reject("an axis has size {}, kernel {} and stride {}, expected all above 0", axis.in, axis.taps,
           axis.stride);
  }
  if (axis.out == 0) {
    const std::int64_t padding = 2 * axis.pad.value_or(0);
    axis.pad = padding / 2;
    axis.out = is_transposed ? checked_add((axis.in - 1) * axis.stride, axis.span()) - padding
                             : (axis.in + padding - axis.span()) / axis.stride + 1;
  }
  if (axis.out < 1) reject("an axis has {} outputs, expected at least 1", axis.out);
  if (is_transposed) std::swap(axis.in, axis.out);
  return axis;
}

// A descriptor gives the padding before and the output size; the padding after follows from them.
std::string padding_of(const Axis& axis) {
  const std::int64_t total =
      checked_add(checked_mul(axis.out - 1, axis.stride), axis.span() - axis.in);
  const std::int64_t before = axis.pad.value_or(total / 2);
  const std::int64_t after = total - before;
  return fmt::format("{}:{}", before, after < 0 && after > -axis.stride ? 0 : after);
}

bool is_among(std::string_view word, std::string_view words) {
  return std::ranges::count(split_words(words), word) > 0;
}

std::optional<Layout> image_layout_of(std::string_view tag) {
  if (is_among(tag, "any undef")) return std::nullopt;
  if (is_among(tag, "abx abc abcd abcde ncw nchw ncdhw")) return Layout::nchw;
  if (is_among(tag, "axb acb acdb acdeb nwc nhwc ndhwc")) return Layout::nhwc;
  reject("an image's tag is {}, expected any, abx or axb", quote(tag));
}

// An activation of the epilogue, or nothing.
std::string_view activation_of(std::string_view post_op) {
  if (post_op.starts_with("eltwise_")) post_op.remove_prefix(std::string_view("eltwise_").size());
  if (is_among(post_op, "relu relu:0 relu:0:0 relu:0.0")) return "relu";
  if (is_among(post_op, "swish:1 swish:1:0 swish:1.0")) return "silu";
  return post_op == "gelu_erf" ? "gelu" : "";
}

}  // namespace

bool starts_like_descriptor(std::string_view text) {
  const std::size_t number = text.find_first_of(digits);
  return number != std::string_view::npos && is_key(text.substr(0, number));
}

LayerRecord read_descriptor(std::string_view descriptor, bool is_transposed, std::int64_t batch) {
  const Values values = read_values(descriptor);
  const std::int64_t groups = value_or(values, "g", 1);
  std::int64_t in_channels = value_or(values, "ic", 0);
  std::int64_t out_channels = value_or(values, "oc", 0);
  if (groups == 0 || in_channels == 0 || out_channels == 0) {
    reject("g is {}, ic {} and oc {}, expected all above 0", groups, in_channels, out_channels);
  }
  if (is_transposed) std::swap(in_channels, out_channels);
  Dims x{batch > 0 ? batch : value_or(values, "mb", 2), in_channels};
  Dims w{out_channels, in_channels / groups};
  Dims y{x[0], out_channels};
  Dims stride;
  Dims dilation;
  std::vector<std::string> padding;
  for (const Axis& given : axes_of(values)) {
    const Axis axis = resolved(given, is_transposed);
    x.push_back(axis.in);
    w.push_back(axis.taps);
    y.push_back(axis.out);
    stride.push_back(axis.stride);
    dilation.push_back(axis.gaps + 1);
    padding.push_back(padding_of(axis));
  }
  LayerRecord record{.name = std::string(descriptor.substr(descriptor.empty() ? 0 : 1)),
                     .is_transposed = is_transposed};
  std::erase(record.name, '"');
  record.fields.values = {{"x", to_string(x)},
                          {"w", to_string(w)},
                          {"y", to_string(y)},
                          {"stride", to_string(stride)},
                          {"dilation", to_string(dilation)},
                          {"pad", fmt::format("{}", fmt::join(padding, "x"))},
                          {"groups", std::to_string(groups)}};
  return record;
}

void set_types(LayerRecord& record, const std::vector<std::string_view>& types) {
  if (!is_among(types.front(), "f64 f32 f16 bf16") ||
      std::ranges::count(types, types.front()) != std::ssize(types)) {
    reject("the types are {}, expected one of f64, f32, f16 and bf16 for all tensors",
           quote(fmt::format("{}", fmt::join(types, ":"))));
  }
  record.fields.values["dtype"] = types.front();
}

void set_image_tags(LayerRecord& record, std::string_view input, std::string_view output) {
  const std::optional<Layout> x = image_layout_of(record.is_transposed ? output : input);
  const std::optional<Layout> y = image_layout_of(record.is_transposed ? input : output);
  auto& values = record.fields.values;
  if (const std::optional<Layout> layout = x ? x : y)
    record.set("layout", layout == Layout::nhwc ? "nhwc" : "nchw");
  if (x && y && x != y)
    values["y_strides"] =
        to_string(TensorDesc::packed(DType::f32, parse_dims("y", values["y"]), *y).strides);
}

void set_filter_tag(LayerRecord& record, std::string_view tag) {
  if (is_among(tag, "any undef")) return;
  // A transposed layer's filter has its two kinds of channels the other way round.
  const std::map<std::string, std::string_view> tags{
      {"oihw", record.is_transposed ? "bax iohw" : "abx oiw oihw oidhw goiw goihw goidhw"},
      {"ohwi", record.is_transposed ? "bxa ihwo" : "axb owi ohwi odhwi gowi gohwi godhwi"},
      {"hwio", record.is_transposed ? "xab" : "xba xcab wio hwio dhwio wigo hwigo dhwigo"}};
  for (const auto& [layout, names] : tags) {
    if (!is_among(tag, names)) continue;
    record.fields.values["filter"] = layout;
    return;
  }
  reject("the filter's tag is {}, expected any or {}", quote(tag),
         record.is_transposed ? "bax, bxa or xab" : "abx, axb or xba");
}

std::string_view set_post_ops(LayerRecord& record, std::string_view post_ops) {
  const auto first = [&] { return post_ops.substr(0, post_ops.find('+')); };
  const auto drop = [&] { post_ops.remove_prefix(std::min(first().size() + 1, post_ops.size())); };
  if (const auto sum = split(first(), ':'); sum.front() == "sum" && sum.size() <= 2) {
    record.set("beta", sum.size() == 2 ? sum[1] : "1");
    drop();
  }
  if (const std::string_view activation = activation_of(first()); !activation.empty()) {
    record.fields.values["activation"] = activation;
    drop();
  }
  return post_ops;
}

}  // namespace faltung
