// `MIOpenDriver conv` commands, as scripts hold them and MIOPEN_ENABLE_LOGGING_CMD=1 prints them.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "problem/importers/importers.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

struct DriverFlag {
  std::string_view name;
  char letter;
  /// Empty for a flag that does not change the problem.
  std::string_view fallback = {};
};

constexpr auto driver_flags = std::to_array<DriverFlag>({{"batchsize", 'n', "100"},
                                                         {"in_channels", 'c', "3"},
                                                         {"out_channels", 'k', "32"},
                                                         {"group_count", 'g', "1"},
                                                         {"spatial_dim", '_', "2"},
                                                         {"in_d", '!', "32"},
                                                         {"in_h", 'H', "32"},
                                                         {"in_w", 'W', "32"},
                                                         {"fil_d", '@', "3"},
                                                         {"fil_h", 'y', "3"},
                                                         {"fil_w", 'x', "3"},
                                                         {"conv_stride_d", '#', "1"},
                                                         {"conv_stride_h", 'u', "1"},
                                                         {"conv_stride_w", 'v', "1"},
                                                         {"pad_d", '$', "0"},
                                                         {"pad_h", 'p', "0"},
                                                         {"pad_w", 'q', "0"},
                                                         {"dilation_d", '^', "1"},
                                                         {"dilation_h", 'l', "1"},
                                                         {"dilation_w", 'j', "1"},
                                                         {"trans_output_pad_d", '%', "0"},
                                                         {"trans_output_pad_h", 'Y', "0"},
                                                         {"trans_output_pad_w", 'X', "0"},
                                                         {"in_layout", 'I', "nchw"},
                                                         {"fil_layout", 'f', "nchw"},
                                                         {"out_layout", 'O', "nchw"},
                                                         {"forw", 'F', "0"},
                                                         {"mode", 'm', "conv"},
                                                         {"pad_mode", 'z', "default"},
                                                         {"bias", 'b', "0"},
                                                         {"pad_val", 'r', "0"},
                                                         {"tensor_vect", 'Z', "0"},
                                                         {"vector_length", 'L', "1"},
                                                         {"iter", 'i'},
                                                         {"verify", 'V'},
                                                         {"verification_cache", 'C'},
                                                         {"time", 't'},
                                                         {"wall", 'w'},
                                                         {"search", 's'},
                                                         {"printconv", 'P'},
                                                         {"dump_output", 'o'},
                                                         {"in_data", 'd'},
                                                         {"weights", 'e'},
                                                         {"in_bias", 'a'},
                                                         {"dout_data", 'D'},
                                                         {"solution", 'S'},
                                                         {"gpualloc", 'G'}});

class DriverCommand {
 public:
  /// From the letters after "conv" on.
  explicit DriverCommand(std::string_view text) {
    text = text.substr(0, text.find_first_of("|;&>\"'"));
    type_ = text.substr(0, text.find_first_of(" \t\r"));
    for (const DriverFlag& flag : driver_flags) values_[std::string(flag.name)] = flag.fallback;
    const std::vector<std::string_view> words = split_words(text.substr(type_.size()));
    for (std::size_t at = 0; at < words.size() && words[at].starts_with('-'); at += 2) {
      const auto* flag =
          std::ranges::find_if(driver_flags, [word = words[at]](const DriverFlag& one) {
            return word.starts_with("--") ? word.substr(2) == one.name
                                          : word.substr(1) == std::string_view(&one.letter, 1);
          });
      if (flag == driver_flags.end() || at + 1 == words.size())
        reject("got {}, expected a known flag of MIOpenDriver with its value", quote(words[at]));
      values_[std::string(flag->name)] = lower_case(words[at + 1]);
    }
  }

  LayerRecord record() const {
    expect_one_of("mode", {"conv", "trans"});
    expect_one_of("pad_mode", {"default", "valid", "same"});
    expect_one_of("spatial_dim", {"2", "3"});
    expect_one_of("forw", {"0", "1", "2", "3", "4", "5", "6"});
    expect_one_of("pad_val", {"0"});
    expect_one_of("tensor_vect", {"0"});
    LayerRecord record{.is_transposed = values_.at("mode") == "trans"};
    auto& fields = record.fields.values;
    fields["dtype"] = dtype();
    if (number("bias") != 0) record.set("bias", "1");
    set_shapes(record);
    const std::int64_t passes = number("forw") == 0 ? 7 : number("forw");
    for (const Pass pass : {Pass::forward, Pass::backward_data, Pass::backward_filter}) {
      if ((passes >> static_cast<int>(pass)) % 2 == 1) record.passes.push_back(pass);
    }
    return record;
  }

 private:
  std::int64_t number(const std::string& flag) const {
    const std::int64_t value = parse_integer("--" + flag, values_.at(flag));
    if (value < 0 || value >= std::int64_t{1} << 30)
      reject("--{} is {}, expected 0 to 2^30", flag, value);
    return value;
  }

  void expect_one_of(const std::string& flag, std::initializer_list<std::string_view> words) const {
    if (std::ranges::count(words, values_.at(flag)) == 0)
      reject("--{} is {}, expected {}", flag, quote(values_.at(flag)), fmt::join(words, ", "));
  }

  std::string_view dtype() const {
    if (type_.empty()) return "f32";
    if (type_ == "fp16") return "f16";
    if (type_ != "bfp16") reject("got conv{}, expected conv, convfp16 or convbfp16", quote(type_));
    return "bf16";
  }

  bool is_channels_last(const std::string& flag) const {
    expect_one_of(flag, {"nchw", "nhwc", "ncdhw", "ndhwc"});
    return values_.at(flag).ends_with('c');
  }

  void set_shapes(LayerRecord& record) const {
    const bool is_transposed = record.is_transposed;
    const std::int64_t groups = std::max<std::int64_t>(number("group_count"), 1);
    Dims x{number("batchsize"), number(is_transposed ? "out_channels" : "in_channels")};
    Dims w{number(is_transposed ? "in_channels" : "out_channels"), x[1] / groups};
    Dims strides;
    Dims dilations;
    Dims pads;
    for (const char axis : std::string_view("dhw").substr(3 - number("spatial_dim"))) {
      const auto along = [&](const char* flag) { return number(flag + std::string{'_', axis}); };
      const std::int64_t stride = std::max<std::int64_t>(along("conv_stride"), 1);
      const std::int64_t span = (along("fil") - 1) * along("dilation") + 1;
      std::int64_t pad = along("pad");
      // The driver applies its mode only where nothing is transposed or dilated.
      if (!is_transposed && span == along("fil") && values_.at("pad_mode") != "default")
        pad = values_.at("pad_mode") == "valid"
                  ? 0
                  : std::max<std::int64_t>(span - 1 - (along("in") - 1) % stride, 0) / 2;
      x.push_back(is_transposed
                      ? (along("in") - 1) * stride + span - 2 * pad + along("trans_output_pad")
                      : along("in"));
      w.push_back(along("fil"));
      strides.push_back(along("conv_stride"));
      dilations.push_back(along("dilation"));
      pads.push_back(pad);
    }
    auto& fields = record.fields.values;
    fields.insert({{"x", to_string(x)},
                   {"w", to_string(w)},
                   {"stride", to_string(strides)},
                   {"dilation", to_string(dilations)},
                   {"pad", to_string(pads)},
                   {"groups", std::to_string(groups)}});
    const bool x_is_last = is_channels_last(is_transposed ? "out_layout" : "in_layout");
    const bool y_is_last = is_channels_last(is_transposed ? "in_layout" : "out_layout");
    record.set("layout", x_is_last ? "nhwc" : "nchw");
    record.set("filter", is_channels_last("fil_layout") ? "ohwi" : "oihw");
    if (x_is_last == y_is_last) return;
    const Dims y = problem_from(record.fields).y().shape;
    fields["y_strides"] = to_string(
        TensorDesc::packed(DType::f32, y, y_is_last ? Layout::nhwc : Layout::nchw).strides);
  }

  std::string_view type_;
  std::map<std::string, std::string> values_;
};

}  // namespace

LogRecords read_miopen_log(std::string_view contents, const LayerOptions& options) {
  const std::vector<SourceLine> lines = lines_after("MIOpenDriver conv", contents);
  if (lines.empty()) return std::nullopt;
  LoggedLayers layers(options);
  for (const SourceLine& line : lines) {
    // A backslash continues a command on the next line.
    std::string command(line.text);
    for (std::string_view rest = contents.substr(line.text.end() - contents.begin());
         trim(command).ends_with('\\') && rest.size() > 1 && command.size() < 4096;) {
      command.resize(command.rfind('\\'));
      const std::string_view next = rest.substr(1, rest.find('\n', 1) - 1);
      (command += ' ') += next;
      rest.remove_prefix(next.size() + 1);
    }
    layers.add(line.number, [&] { return DriverCommand(command).record(); });
  }
  return layers.take();
}

}  // namespace faltung
