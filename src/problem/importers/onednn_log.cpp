// What a program prints under ONEDNN_VERBOSE=1.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <span>

#include "problem/importers/onednn_terms.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

struct LoggedTensor {
  std::string_view type = "undef";
  std::string_view tag = "any";
};

// Each is written as src:f32:a:blocked:acdb::f0, and before version 3.6 with src_f32.
std::map<std::string_view, LoggedTensor> read_tensors(std::string_view text) {
  std::map<std::string_view, LoggedTensor> tensors;
  for (std::string_view word : split_words(text)) {
    if (word.starts_with("diff_")) word.remove_prefix(std::string_view("diff_").size());
    const std::vector<std::string_view> parts =
        split(word.substr(std::min<std::size_t>(4, word.size())), ':');
    LoggedTensor tensor{parts.front()};
    // Only a plain layout that the program asked for tells how its own tensors lie.
    const bool is_programs = parts.size() > 3 && parts[1].find('a') == std::string_view::npos &&
                             (parts[3].starts_with("abc") || parts[3].starts_with("ac")) &&
                             parts[3].find_first_of("0123456789") == std::string_view::npos;
    if (is_programs) tensor.tag = parts[3];
    tensors.emplace(word.substr(0, 3), tensor);
  }
  return tensors;
}

// From the primitive on: implementation, direction, tensors, attributes, algorithm and descriptor.
LayerRecord read_primitive(std::span<const std::string_view> fields,
                           std::string_view& other_post_ops) {
  if (fields.size() < 8) reject("the line is cut short, expected a descriptor and a time");
  LayerRecord record = read_descriptor(fields[6], fields[0] == "deconvolution");
  auto tensors = read_tensors(fields[3]);
  set_types(record, {tensors["src"].type, tensors["wei"].type, tensors["dst"].type});
  set_image_tags(record, tensors["src"].tag, tensors["dst"].tag);
  const bool has_bias = tensors["bia"].type != "undef";
  if (has_bias) record.set("bias", "1");
  if (fields[2].starts_with("forward")) {
    record.passes = {Pass::forward};
  } else if (fields[2] == "backward_data") {
    record.passes = {Pass::backward_data};
  } else if (fields[2] == "backward_weights") {
    record.passes = {Pass::backward_filter};
    if (has_bias) record.passes.push_back(Pass::backward_bias);
  } else {
    reject("the direction is {}, expected forward, backward_data or backward_weights",
           quote(fields[2]));
  }
  constexpr std::string_view post_ops = "attr-post-ops:";
  for (const std::string_view attribute : split_words(fields[4])) {
    if (attribute.starts_with(post_ops))
      other_post_ops = set_post_ops(record, attribute.substr(post_ops.size()));
    if (attribute.starts_with("attr-fpmath:") && !attribute.starts_with("attr-fpmath:strict"))
      record.set("allow_tf32", "1");
  }
  return record;
}

}  // namespace

LogRecords read_onednn_log(std::string_view contents, const LayerOptions& options) {
  // Earlier releases spell it without "one".
  std::vector<SourceLine> lines = lines_after("onednn_verbose,", contents);
  if (lines.empty()) lines = lines_after("dnnl_verbose,", contents);
  if (lines.empty()) return std::nullopt;
  LoggedLayers layers(options);
  std::set<std::string_view> told;
  for (const SourceLine& line : lines) {
    const std::vector<std::string_view> fields = split(line.text, ',');
    const auto run = std::ranges::find(fields, "exec");
    if (fields.end() - run < 3 || (run[2] != "convolution" && run[2] != "deconvolution")) continue;
    std::string_view other_post_ops;
    layers.add(line.number,
               [&] { return read_primitive({run + 2, fields.end()}, other_post_ops); });
    if (!other_post_ops.empty() && told.insert(other_post_ops).second) {
      omit(options, line.number, fmt::format("the post-ops of line {}", line.number),
           fmt::format("got {}, expected sum, then relu, gelu_erf or swish:1",
                       quote(other_post_ops)));
    }
  }
  return layers.take();
}

}  // namespace faltung
