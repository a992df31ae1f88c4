// cuDNN's log of its calls, under CUDNN_LOGLEVEL_DBG=3. A layer is an operation that the graph
// interface finalizes, or a call of the older interface.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "problem/importers/importers.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

constexpr std::size_t npos = std::string_view::npos;

std::string_view text_between(std::string_view text, std::string_view start,
                              std::string_view ends) {
  const std::size_t at = text.find(start);
  if (at == npos) return {};
  text.remove_prefix(at + start.size());
  return text.substr(0, text.find_first_of(ends));
}

class LoggedCall {
 public:
  /// From its first line's end. Each further line has an argument, or a member of the one before.
  explicit LoggedCall(std::string_view rest) {
    std::string owner;
    while (rest.size() > 1) {
      const std::string_view line = rest.substr(1, rest.find('\n', 1) - 1);
      rest.remove_prefix(line.size() + 1);
      const std::string_view name = trim(text_between(line, "i! ", ":"));
      if (name.empty() || name == "Time" || line.find("CuDNN (v") != npos) break;
      const std::string_view value = text_between(line, "val=", " ;");
      if (name == "descriptor") kind_ = text_between(line, "type=", ":;");
      // The gradients of x, w and y have their shapes.
      if (name.ends_with("Desc")) owner = name.substr(name.size() == 6 && name[0] == 'd' ? 1 : 0);
      const bool is_scale = name.starts_with("alpha") || name == "beta";
      values_.emplace(is_scale ? std::string(name) : owner + "." + std::string(name), value);
    }
  }

  std::string_view kind() const { return kind_; }
  /// A call's result and its errors are entries of their own.
  bool has_arguments() const { return has("xDesc.dimA") || has("wDesc.dimA"); }

  LayerRecord record(Pass pass) const {
    const Dims x = dims("xDesc.dimA");
    const Dims w = dims("wDesc.dimA");
    if (x.size() < 3 || w.size() != x.size() || w[1] < 1)
      reject("x is {} and w {}, expected an image and its filter", to_string(x), to_string(w));
    LayerRecord record{.passes = {pass}};
    auto& fields = record.fields.values;
    fields = {{"x", to_string(x)},
              {"w", to_string(w)},
              {"y", to_string(dims("yDesc.dimA"))},
              {"groups", std::to_string(x[1] / w[1])},
              {"stride", to_string(dims("convDesc.strideA"))},
              {"dilation", to_string(dims("convDesc.dilationA"))},
              {"pad", padding()},
              {"dtype", std::string(dtype())},
              {"flip", value("convDesc.mode") == "CUDNN_CONVOLUTION" ? "1" : "0"},
              {"x_strides", to_string(dims("xDesc.strideA"))},
              {"y_strides", to_string(dims("yDesc.strideA"))}};
    if (has("wDesc.strideA")) {
      fields["w_strides"] = to_string(dims("wDesc.strideA"));
    } else {
      record.set("filter", value("wDesc.format") == "CUDNN_TENSOR_NHWC" ? "ohwi" : "oihw");
    }
    // The graph interface leaves this to the choice of an engine.
    if (has("convDesc.mathType") && dtype() == "f32")
      record.set("allow_tf32", value("convDesc.mathType") == "CUDNN_FMA_MATH" ? "0" : "1");
    for (const auto& [field, name] :
         {std::pair("alpha", "alpha"), {"alpha", "alpha1"}, {"beta", "beta"}, {"beta", "alpha2"}}) {
      if (has(name)) fields[field] = value(name);
    }
    if (has("biasDesc.dimA")) record.set("bias", "1");
    if (value("activationDesc.mode") == "CUDNN_ACTIVATION_RELU") record.set("activation", "relu");
    return record;
  }

 private:
  bool has(const std::string& name) const { return values_.contains(name); }
  std::string_view value(const std::string& name) const {
    return has(name) ? values_.at(name) : "";
  }

  Dims dims(const std::string& name) const {
    if (!has(name)) reject("the call lacks {}, expected all its arguments", name);
    std::string text(text_between(value(name), "[", "]"));
    std::ranges::replace(text, ',', 'x');
    return parse_dims(name, text);
  }

  std::string padding() const {
    const bool is_even = has("convDesc.padA");
    const Dims before = dims(is_even ? "convDesc.padA" : "convDesc.lowerPadA");
    const Dims after = dims(is_even ? "convDesc.padA" : "convDesc.upperPadA");
    std::vector<std::string> axes;
    for (int axis = 0; axis < std::min(before.size(), after.size()); ++axis)
      axes.push_back(fmt::format("{}:{}", before[axis], after[axis]));
    return fmt::format("{}", fmt::join(axes, "x"));
  }

  std::string_view dtype() const {
    const std::string_view type = value(has("xDesc.type") ? "xDesc.type" : "xDesc.dataType");
    const std::map<std::string_view, std::string_view> names{{"CUDNN_DATA_DOUBLE", "f64"},
                                                             {"CUDNN_DATA_FLOAT", "f32"},
                                                             {"CUDNN_DATA_HALF", "f16"},
                                                             {"CUDNN_DATA_BFLOAT16", "bf16"}};
    if (!names.contains(type))
      reject("the type is {}, expected f64, f32, f16 or bf16", quote(type));
    return names.at(type);
  }

  std::string_view kind_;
  std::map<std::string, std::string_view> values_;
};

}  // namespace

LogRecords read_cudnn_log(std::string_view contents, const LayerOptions& options) {
  const std::vector<SourceLine> lines = lines_after("! CuDNN (v", contents);
  if (lines.empty()) return std::nullopt;
  const std::map<std::string_view, Pass> passes{
      {"cudnnConvolutionForward", Pass::forward},
      {"cudnnConvolutionBiasActivationForward", Pass::forward},
      {"cudnnConvolutionBackwardData", Pass::backward_data},
      {"cudnnConvolutionBackwardFilter", Pass::backward_filter},
      {"CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR", Pass::forward},
      {"CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR", Pass::backward_data},
      {"CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR", Pass::backward_filter}};
  LoggedLayers layers(options);
  for (const SourceLine& line : lines) {
    const std::string_view function = text_between(line.text, "function ", "(");
    const bool finalizes = function == "cudnnBackendFinalize";
    if (!finalizes && !passes.contains(function)) continue;
    const LoggedCall call(contents.substr(line.text.end() - contents.begin()));
    const auto pass = passes.find(finalizes ? call.kind() : function);
    if (pass != passes.end() && call.has_arguments())
      layers.add(line.number, [&] { return call.record(pass->second); });
  }
  return layers.take();
}

}  // namespace faltung
