#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <span>

#include "problem/checked.hpp"
#include "problem/fields.hpp"
#include "problem/names.hpp"
#include "problem/shapes.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

// clang-format off
constexpr auto field_names = std::to_array<std::string_view>({
    "x", "w", "y", "stride", "pad", "dilation", "groups", "output_padding", "flip", "dtype",
    "layout", "filter", "bias", "alpha", "beta", "activation", "slope", "input_activation",
    "input_slope", "allow_tf32", "allow_half_accumulation", "deterministic", "allow_transforms",
    "x_strides", "w_strides", "y_strides", "bias_strides", "x_align", "w_align", "y_align",
    "bias_align", "bias_dtype"});
// clang-format on

template <class Words>
std::size_t index_in(const Words& words, std::string_view field, std::string_view word) {
  const auto found = std::find(std::begin(words), std::end(words), word);
  if (found == std::end(words)) {
    reject("{} is {}, expected one of {}", field, quote(word), fmt::join(words, ", "));
  }
  return found - std::begin(words);
}

Padding parse_padding(std::string_view text) {
  if (text == "valid") return valid;
  if (text == "same") return same;
  if (text == "causal") return causal;
  if (text == "full") return full;
  Padding padding{Dims()};
  try {
    for (const std::string_view axis : split(text, 'x')) {
      const std::size_t colon = axis.find(':');
      padding.before.push_back(parse_integer("pad", axis.substr(0, colon)));
      padding.after.push_back(
          parse_integer("pad", colon == std::string_view::npos ? axis : axis.substr(colon + 1)));
    }
  } catch (const InvalidArgument&) {
    reject("pad is {}, expected same, valid, causal, full or amounts such as 1, 2x1 or 3:0",
           quote(text));
  }
  return padding;
}

class Reader {
 public:
  explicit Reader(const Fields& fields) : fields_(fields) {}

  bool has(std::string_view key) const { return fields_.values.contains(key); }

  std::string_view text(std::string_view key, std::string_view fallback) const {
    const auto found = fields_.values.find(key);
    return found == fields_.values.end() ? fallback : found->second;
  }

  Dims shape(std::string_view key) const {
    if (!has(key)) reject("{0} is missing, expected its shape, such as {0}=8x8x3x3", key);
    return parse_dims(key, text(key, ""));
  }

  bool flag(std::string_view key, bool fallback = false) const {
    constexpr std::array<std::string_view, 4> words{"0", "1", "false", "true"};
    return has(key) ? index_in(words, key, text(key, "")) % 2 == 1 : fallback;
  }

  Activation activation(std::string_view key) const {
    return static_cast<Activation>(index_in(activation_names, key, text(key, "none")));
  }

  double slope(std::string_view key) const {
    return has(key) ? parse_real(key, text(key, "")) : default_slope;
  }

  Layout layout() const {
    constexpr std::array<std::string_view, 6> words{"nchw", "nhwc", "ncw", "nwc", "ncdhw", "ndhwc"};
    return static_cast<Layout>(index_in(words, "layout", text("layout", "nchw")) % 2);
  }

  Layout filter_layout() const {
    const std::string_view word = text("filter", layout() == Layout::nhwc ? "ohwi" : "oihw");
    return static_cast<Layout>(2 + index_in(std::span(layout_names).subspan(2), "filter", word));
  }

  TensorDesc tensor(const std::string& name, const Dims& shape) const {
    const std::string type_key = has(name + "_dtype") ? name + "_dtype" : "dtype";
    const auto dtype = static_cast<DType>(index_in(dtype_names, type_key, text(type_key, "f32")));
    TensorDesc desc = TensorDesc::packed(dtype, shape, name == "w" ? filter_layout() : layout());
    if (const std::string key = name + "_strides"; has(key)) {
      desc.strides = parse_dims(key, text(key, ""));
    }
    if (const std::string key = name + "_align"; has(key)) {
      constexpr std::array<std::string_view, 4> words{"2", "4", "8", "16"};
      desc.alignment = 2 << index_in(words, key, text(key, ""));
    }
    return desc;
  }

  Options options() const {
    return {.stride = parse_dims("stride", text("stride", "1")),
            .padding = parse_padding(text("pad", "0")),
            .dilation = parse_dims("dilation", text("dilation", "1")),
            .groups = parse_integer("groups", text("groups", "1")),
            .flip = flag("flip"),
            .alpha = parse_real("alpha", text("alpha", "1")),
            .beta = parse_real("beta", text("beta", "0")),
            .activation = activation("activation"),
            .math = {.allow_tf32 = flag("allow_tf32"),
                     .allow_half_accumulation = flag("allow_half_accumulation"),
                     .deterministic = flag("deterministic"),
                     .allow_transforms = flag("allow_transforms", true)},
            .prologue = {activation("input_activation"), slope("input_slope")},
            .slope = slope("slope")};
  }

 private:
  const Fields& fields_;
};

}  // namespace

bool is_problem_field(std::string_view key) {
  return std::ranges::find(field_names, key) != field_names.end();
}

Fields split_fields(std::string_view text) {
  check_line_length(text);
  Fields fields;
  for (const std::string_view word : split_words(text)) {
    const std::size_t equals = word.find('=');
    if (equals != std::string_view::npos) {
      const std::string_view key = word.substr(0, equals);
      if (!fields.values.emplace(key, word.substr(equals + 1)).second) {
        reject("{} is given twice, expected each field once", quote(key));
      }
    } else if (fields.operation.empty() && fields.values.empty()) {
      fields.operation = word;
    } else {
      reject("got {}, expected a field such as stride=2", quote(word));
    }
  }
  return fields;
}

Problem problem_from(const Fields& fields) {
  constexpr std::array<std::string_view, 5> operations{pass_names[0], pass_names[1], pass_names[2],
                                                       pass_names[3], "transposed"};
  const std::size_t operation =
      fields.operation.empty() ? 0 : index_in(operations, "the pass", fields.operation);
  const bool is_transposed = operation == pass_names.size();
  const Pass pass = is_transposed ? Pass::backward_data : static_cast<Pass>(operation);
  for (const auto& [key, value] : fields.values) index_in(field_names, "a field's name", key);
  const Reader reader(fields);
  if (!is_transposed && reader.has("output_padding")) {
    reject("{} got output_padding, expected it only with transposed", to_string(pass));
  }
  const Options options = reader.options();
  if (pass == Pass::backward_bias && reader.has("y") && !reader.has("x")) {
    const TensorDesc dy = reader.tensor("y", reader.shape("y"));
    return Problem::backward_bias(dy, reader.tensor("bias", dy.shape[1]), options);
  }

  const Dims output_padding = parse_dims("output_padding", reader.text("output_padding", "0"));
  Operands operands{reader.tensor("x", reader.shape("x")), reader.tensor("w", reader.shape("w"))};
  const auto make = [&] {
    return is_transposed ? Problem::transposed(operands, options, output_padding)
                         : Problem(pass, operands, options);
  };
  // A first problem infers the shapes of y and the bias; the fields then say how they lie.
  const Problem inferred = make();
  const Dims y_shape = is_transposed ? inferred.x().shape : inferred.y().shape;
  operands.y = reader.tensor("y", reader.has("y") ? reader.shape("y") : y_shape);
  if (reader.flag("bias") || pass == Pass::backward_bias) {
    operands.bias = reader.tensor(
        "bias", pass == Pass::backward_data ? inferred.x().shape[1] : inferred.y().shape[1]);
  } else if (reader.has("bias_strides") || reader.has("bias_align") || reader.has("bias_dtype")) {
    reject("got bias_strides, bias_align or bias_dtype, expected bias=1 with them");
  }
  return make();
}

Problem Problem::parse(std::string_view text) { return problem_from(split_fields(text)); }

}  // namespace faltung
