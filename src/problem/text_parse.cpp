#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <span>

#include "problem/checked.hpp"
#include "problem/fields.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

// Besides these, each operand has a field for its strides and its alignment.
// clang-format off
constexpr auto field_names = std::to_array<std::string_view>({
    "x", "w", "y", "stride", "pad", "dilation", "groups", "output_padding", "flip", "dtype",
    "layout", "filter", "bias", "alpha", "beta", "activation", "slope", "input_activation",
    "input_slope", "allow_tf32", "allow_half_accumulation", "deterministic", "allow_transforms",
    "x2", "join", "input_scale", "input_shift", "upsample", "pad_mode", "scale", "addend", "gamma",
    "norm", "epsilon", "norm_factor", "norm_scale", "norm_shift", "statistics", "bias_dtype",
    "input_scale_dtype", "input_shift_dtype", "scale_dtype", "norm_scale_dtype",
    "norm_shift_dtype", "saved", "saved_mean", "saved_scale", "saved_shift", "preactivation",
    "sums"});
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

  double real(std::string_view key, double fallback) const {
    return has(key) ? parse_real(key, text(key, "")) : fallback;
  }

  /// The first of the names, if the field is absent.
  template <class Enum>
  Enum choice(std::string_view key, const auto& names) const {
    return static_cast<Enum>(index_in(names, key, text(key, names[0])));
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
    auto dtype = static_cast<DType>(index_in(dtype_names, type_key, text(type_key, "f32")));
    if (is_always_f32(Operand(index_in(operand_names, "an operand", name)))) dtype = DType::f32;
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
            .alpha = real("alpha", 1),
            .beta = real("beta", 0),
            .activation = choice<Activation>("activation", activation_names),
            .math = {.allow_tf32 = flag("allow_tf32"),
                     .allow_half_accumulation = flag("allow_half_accumulation"),
                     .deterministic = flag("deterministic"),
                     .allow_transforms = flag("allow_transforms", true)},
            .prologue = {choice<Activation>("input_activation", activation_names),
                         real("input_slope", default_slope),
                         choice<PaddingMode>("pad_mode", padding_mode_names),
                         parse_dims("upsample", text("upsample", "1")),
                         choice<JoinAxis>("join", join_axis_names)},
            .slope = real("slope", default_slope),
            .gamma = real("gamma", 1),
            .norm = {choice<NormKind>("norm", norm_names), real("epsilon", default_epsilon),
                     real("norm_factor", 1)}};
  }

  /// Those whose shapes follow from the image's and the output's.
  void add_block_operands(Operands& operands, const Dims& image, const Dims& output) const {
    const auto add = [&](Operand operand, const Dims& shape) {
      set_operand(operands, operand, tensor(std::string(to_string(operand)), shape));
    };
    const auto add_by_word = [&](std::string_view key, Operand operand, const Dims& like) {
      constexpr std::array<std::string_view, 3> words{"none", "channel", "sample"};
      const auto kind = choice<int>(key, words);
      if (kind > 0) add(operand, kind == 1 ? Dims(like[1]) : Dims{like[0], like[1]});
    };
    for (const Operand operand : {Operand::input_scale, Operand::input_shift})
      add_by_word(to_string(operand), operand, image);
    for (const Operand operand : {Operand::saved_mean, Operand::saved_scale, Operand::saved_shift})
      add_by_word(to_string(operand), operand, output);
    for (const Operand operand : {Operand::sum, Operand::product_sum})
      add_by_word("sums", operand, output);
    for (const Operand operand : {Operand::scale, Operand::addend, Operand::norm_scale,
                                  Operand::norm_shift, Operand::saved, Operand::preactivation}) {
      if (flag(to_string(operand))) add(operand, is_like_output(operand) ? output : output[1]);
    }
    const std::string_view groups = text("statistics", "none");
    if (groups == "none") return;
    for (const Operand operand : {Operand::mean, Operand::variance}) {
      add(operand, groups == "channel" ? Dims(output[1])
                                       : Dims{output[0], parse_integer("statistics", groups)});
    }
  }

  void expect_operands_of_fields(const Operands& operands) const {
    for (auto place = std::size_t(Operand::bias); place < operand_count; ++place) {
      if (optional_operand(operands, Operand(place))) continue;
      const std::string name(operand_names[place]);
      if (has(name + "_strides") || has(name + "_align") || has(name + "_dtype")) {
        reject("got {0}_strides, {0}_align or {0}_dtype, expected {1} with them", name,
               name == "bias" ? "bias=1" : "the field for " + name);
      }
    }
  }

 private:
  const Fields& fields_;
};

}  // namespace

bool is_problem_field(std::string_view key) {
  for (const std::string_view suffix : {"_strides", "_align"}) {
    if (key.ends_with(suffix))
      return std::ranges::count(operand_names, key.substr(0, key.size() - suffix.size())) > 0;
  }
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
  for (const auto& [key, value] : fields.values) {
    if (is_problem_field(key)) continue;
    reject("a field's name is {}, expected one of {}, or an operand's with _strides or _align",
           quote(key), fmt::join(field_names, ", "));
  }
  const Reader reader(fields);
  if (!is_transposed && reader.has("output_padding")) {
    reject("{} got output_padding, expected it only with transposed", to_string(pass));
  }
  const Options options = reader.options();
  if (pass == Pass::backward_bias && reader.has("y") && !reader.has("x")) {
    const TensorDesc dy = reader.tensor("y", reader.shape("y"));
    Operands others;
    reader.add_block_operands(others, dy.shape, dy.shape);
    if (others != Operands() || reader.has("x2"))
      reject("backward_bias got an operand of a block, expected only dy and db");
    return Problem::backward_bias(dy, reader.tensor("bias", dy.shape[1]), options);
  }

  const Dims output_padding = parse_dims("output_padding", reader.text("output_padding", "0"));
  Operands operands{reader.tensor("x", reader.shape("x")), reader.tensor("w", reader.shape("w"))};
  if (reader.has("x2")) operands.x2 = reader.tensor("x2", reader.shape("x2"));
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
  }
  if (pass == Pass::backward_bias) {
    reader.add_block_operands(operands, operands.x.shape, y_shape);
  } else if (pass == Pass::backward_data) {
    reader.add_block_operands(operands, inferred.y().shape, inferred.x().shape);
  } else {
    reader.add_block_operands(operands, inferred.image_shape(), y_shape);
  }
  reader.expect_operands_of_fields(operands);
  return make();
}

Problem Problem::parse(std::string_view text) { return problem_from(split_fields(text)); }

}  // namespace faltung
