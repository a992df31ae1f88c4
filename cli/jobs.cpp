#include "jobs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <random>
#include <set>

#include "files.hpp"
#include "onnx.hpp"

namespace faltung::cli {
namespace {

// A problem has fields, and a benchdnn descriptor has channel counts; a missing file has neither.
bool is_inline(const std::string& source) {
  std::error_code ignored;
  const std::string code = source.substr(0, source.find(" #"));
  const auto has = [&](const char* text) { return code.find(text) != std::string::npos; };
  if (std::filesystem::exists(source, ignored)) return false;
  return has("MIOpenDriver conv") || has("_verbose,") || has(" --") ||
         (!has("/") && (has("=") || (has("ic") && has("oc") && !has("."))));
}

std::vector<std::string> field_variants(const LayerArguments& arguments) {
  std::vector<std::string> variants{arguments.fields};
  const auto multiply = [&](const char* key, const std::vector<std::string>& values) {
    if (values.empty()) return;
    std::vector<std::string> product;
    for (const std::string& variant : variants) {
      for (const std::string& value : values) {
        product.push_back(fmt::format("{} {}={}", variant, key, value));
      }
    }
    variants = std::move(product);
  };
  multiply("dtype", arguments.dtypes);
  multiply("layout", arguments.layouts);
  return variants;
}

std::vector<Pass> passes_named(const std::vector<std::string>& names) {
  std::vector<Pass> passes;
  for (const Pass pass :
       {Pass::forward, Pass::backward_data, Pass::backward_filter, Pass::backward_bias}) {
    if (std::ranges::count(names, to_string(pass)) > 0) passes.push_back(pass);
  }
  return passes;
}

bool is_next_pass(const Layer& before, const Layer& job) {
  return before.name == job.name && before.problem.pass() < job.problem.pass() &&
         before.problem.y() == job.problem.y();
}

// Draws layers, each with all its passes. It avoids the standard distributions, whose numbers
// differ between libraries.
std::vector<Layer> draw_sample(const std::vector<Layer>& jobs, std::size_t count,
                               std::uint64_t seed) {
  std::vector<std::size_t> starts;
  for (std::size_t at = 0; at < jobs.size(); ++at) {
    if (at == 0 || !is_next_pass(jobs[at - 1], jobs[at])) starts.push_back(at);
  }
  starts.push_back(jobs.size());
  std::mt19937_64 generator(seed);
  std::vector<Layer> sample;
  for (std::size_t layer = 0; layer + 1 < starts.size(); ++layer) {
    if (generator() % (starts.size() - 1 - layer) >= count) continue;
    --count;
    for (std::size_t at = starts[layer]; at < starts[layer + 1]; ++at) sample.push_back(jobs[at]);
  }
  return sample;
}

void keep_only(std::vector<Layer>& jobs, std::string Layer::* key, const char* what,
               const std::vector<std::string>& wanted) {
  if (wanted.empty()) return;
  for (const std::string& value : wanted) {
    if (std::ranges::count(jobs, value, key) == 0) {
      throw InvalidArgument(fmt::format("no layer has the {} '{}'", what, value));
    }
  }
  std::erase_if(jobs, [&](const Layer& job) { return std::ranges::count(wanted, job.*key) == 0; });
}

// Runs `work`, and puts the source's name before the message of any error in the input.
template <class Work>
auto from_source(const std::string& source, const Work& work) {
  try {
    return work();
  } catch (const InvalidArgument& error) {
    constexpr std::size_t longest = 200;
    throw InvalidArgument(fmt::format("{}{}: {}", source.substr(0, longest),
                                      source.size() > longest ? "..." : "", error.what()));
  }
}

std::string contents_of(const std::string& source, const LayerArguments& arguments,
                        std::vector<Omission>& left_out) {
  if (is_onnx(source))
    return from_source(source, [&] { return layers_of_onnx(source, arguments, left_out); });
  if (is_inline(source)) return source;
  const FilePtr file = source == "-" ? FilePtr(nullptr, std::fclose) : open_input(source);
  return from_source(
      source, [&] { return read_up_to(file ? file.get() : stdin, most_layer_list_bytes + 1); });
}

}  // namespace

Jobs load_jobs(const LayerArguments& arguments, Device device) {
  if ((!arguments.axes.empty() || !arguments.examples.empty()) &&
      std::ranges::none_of(arguments.sources, is_onnx)) {
    throw InvalidArgument(fmt::format("got {}, expected it only with a model that ends in .onnx",
                                      arguments.axes.empty() ? "--example" : "--axis"));
  }
  std::vector<Omission> left_out;
  std::vector<std::string> contents;
  contents.reserve(arguments.sources.size());
  for (const std::string& source : arguments.sources)
    contents.push_back(contents_of(source, arguments, left_out));
  std::set<std::pair<std::string, std::string>> omitted;
  const auto omit = [&](const Omission& one) {
    if (omitted.emplace(one.name, one.reason).second) left_out.push_back(one);
  };
  std::vector<Layer> jobs;
  for (const std::string& fields : field_variants(arguments)) {
    std::vector<Layer> layers;
    for (std::size_t index = 0; index < contents.size(); ++index) {
      const std::string& source = arguments.sources[index];
      LayerOptions options{
          passes_named(arguments.passes),
          fields,
          arguments.batch,
          device,
          is_inline(source) ? "" : std::filesystem::path(source).parent_path().string(),
          omit};
      // A model's passes are chosen already: a transposed layer's forward pass has another name.
      if (is_onnx(source)) options.passes.clear();
      const auto parsed =
          from_source(source, [&] { return parse_layers(contents[index], options); });
      layers.insert(layers.end(), parsed.begin(), parsed.end());
    }
    keep_only(layers, &Layer::name, "name", arguments.names);
    keep_only(layers, &Layer::family, "family", arguments.families);
    if (arguments.sample) layers = draw_sample(layers, *arguments.sample, arguments.seed);
    jobs.insert(jobs.end(), layers.begin(), layers.end());
  }
  for (const std::string& line : describe(left_out)) fmt::print(stderr, "faltung: {}\n", line);
  if (jobs.empty()) {
    throw InvalidArgument(fmt::format("found no layer to run in {}, expected at least one",
                                      fmt::join(arguments.sources, ", ")));
  }
  return {std::move(jobs), std::move(left_out)};
}

std::vector<std::string> describe(const std::vector<Omission>& left_out) {
  std::map<std::string_view, std::vector<std::string_view>> names;
  for (const Omission& one : left_out) names[one.reason].push_back(one.name);
  std::vector<std::string> lines;
  lines.reserve(names.size());
  for (const auto& [reason, own] : names)
    lines.push_back(fmt::format("left out {}: {}", fmt::join(own, ", "), reason));
  return lines;
}

std::string label_of(const Layer& job) {
  std::string text = to_string(job.problem);
  if (job.name.empty()) return text;
  return fmt::format("{} {} {} {}", job.name, to_string(job.problem.pass()),
                     to_string(job.problem.dtype()),
                     text.find("layout=nhwc") == std::string::npos ? "nchw" : "nhwc");
}

}  // namespace faltung::cli
