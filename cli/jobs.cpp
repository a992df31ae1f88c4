#include "jobs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>
#include <numeric>
#include <random>

namespace faltung::cli {
namespace {

std::string read_all(std::FILE* file, const std::string& name) {
  std::string contents;
  std::array<char, 1 << 16> buffer{};
  while (std::feof(file) == 0 && std::ferror(file) == 0) {
    contents.append(buffer.data(), std::fread(buffer.data(), 1, buffer.size(), file));
  }
  if (std::ferror(file) != 0) {
    throw InvalidArgument(fmt::format("cannot read {}: {}", name, std::strerror(errno)));
  }
  return contents;
}

// A problem has fields, and a benchdnn descriptor has channel counts; a missing file has neither.
bool is_inline(const std::string& source) {
  std::error_code ignored;
  const std::string code = source.substr(0, source.find(" #"));
  const auto has = [&](const char* text) { return code.find(text) != std::string::npos; };
  return !std::filesystem::exists(source, ignored) && !has("/") &&
         (has("=") || (has("ic") && has("oc") && !has(".")));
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

}  // namespace

std::string read_file(const std::string& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"),
                                                             std::fclose);
  if (!file) throw InvalidArgument(fmt::format("cannot read {}: {}", path, std::strerror(errno)));
  return read_all(file.get(), path);
}

std::vector<Layer> load_jobs(const LayerArguments& arguments, Device device) {
  std::vector<std::string> contents;
  for (const std::string& source : arguments.sources) {
    if (source == "-") {
      contents.push_back(read_all(stdin, "standard input"));
    } else {
      contents.push_back(is_inline(source) ? source : read_file(source));
    }
  }
  std::vector<Layer> jobs;
  for (const std::string& fields : field_variants(arguments)) {
    std::vector<Layer> layers;
    for (std::size_t index = 0; index < contents.size(); ++index) {
      try {
        const auto parsed = parse_layers(
            contents[index], {passes_named(arguments.passes), fields, arguments.batch, device});
        layers.insert(layers.end(), parsed.begin(), parsed.end());
      } catch (const InvalidArgument& error) {
        throw InvalidArgument(fmt::format("{}: {}", arguments.sources[index], error.what()));
      }
    }
    keep_only(layers, &Layer::name, "name", arguments.names);
    keep_only(layers, &Layer::family, "family", arguments.families);
    if (arguments.sample) layers = draw_sample(layers, *arguments.sample, arguments.seed);
    jobs.insert(jobs.end(), layers.begin(), layers.end());
  }
  if (jobs.empty()) {
    throw InvalidArgument(fmt::format("found no layer to run in {}, expected at least one",
                                      fmt::join(arguments.sources, ", ")));
  }
  return jobs;
}

std::string label_of(const Layer& job) {
  std::string text = to_string(job.problem);
  if (job.name.empty()) return text;
  return fmt::format("{} {} {} {}", job.name, to_string(job.problem.pass()),
                     to_string(job.problem.dtype()),
                     text.find("layout=nhwc") == std::string::npos ? "nchw" : "nhwc");
}

}  // namespace faltung::cli
