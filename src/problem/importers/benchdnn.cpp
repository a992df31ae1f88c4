// The lists of oneDNN's benchdnn: descriptors, and options that hold for those after them.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <map>

#include "problem/importers/onednn_terms.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

constexpr std::size_t most_nested_lists = 16;
constexpr int most_included_lists = 10'000;

// These steer benchdnn itself.
constexpr std::string_view idle_options =
    "alg allow-enum-tags-only attr-same-pd-check attr-scratchpad canonical check-ref-impl "
    "cold-cache "
    "cpu-isa-hints ctx-exe ctx-init engine execution-mode fast-ref fast-ref-gpu fix-times-per-prb "
    "global-impl global-skip-impl impl max-ms-per-prb mem-check memory-kind mode mode-modifier "
    "num-streams perf-template repeats-per-prb skip-impl stream-kind summary verbose";
// Each takes a list of values, and a descriptor stands for all their combinations.
constexpr std::string_view problem_options =
    "attr-deterministic attr-fpmath attr-post-ops attr-scales attr-zero-points bia-dt dir dt dtag "
    "mb stag wtag";

/// One value of each option that is set.
using Combination = std::map<std::string, std::string, std::less<>>;

std::string_view value_of(const Combination& options, std::string_view name,
                          std::string_view fallback = "") {
  const auto found = options.find(name);
  return found == options.end() ? fallback : found->second;
}

void set_direction(LayerRecord& record, const Combination& options) {
  const std::string direction = lower_case(value_of(options, "dir"));
  const bool has_bias = direction.ends_with('b') || value_of(options, "bia-dt", "undef") != "undef";
  if (has_bias) record.set("bias", "1");
  if (direction == "fwd_b" || direction == "fwd_d" || direction == "fwd_i") {
    record.passes = {Pass::forward};
  } else if (direction == "bwd_d") {
    record.passes = {Pass::backward_data};
  } else if (direction == "bwd_w" || direction == "bwd_wb") {
    record.passes = {Pass::backward_filter};
    if (has_bias) record.passes.push_back(Pass::backward_bias);
  } else if (!direction.empty()) {
    reject("--dir is {}, expected FWD_B, FWD_D, FWD_I, BWD_D, BWD_W or BWD_WB",
           quote(value_of(options, "dir")));
  }
}

void set_options(LayerRecord& record, const Combination& options) {
  if (options.contains("dt")) set_types(record, split(value_of(options, "dt"), ':'));
  set_image_tags(record, value_of(options, "stag", "any"), value_of(options, "dtag", "any"));
  set_filter_tag(record, value_of(options, "wtag", "any"));
  for (const char* name : {"attr-scales", "attr-zero-points"}) {
    if (!value_of(options, name).empty()) reject("it has --{}, expected no quantization", name);
  }
  // The other modes allow even fewer bits.
  if (const std::string_view mode = value_of(options, "attr-fpmath"); !mode.empty())
    record.set("allow_tf32", mode.starts_with("strict") ? "0" : "1");
  if (const std::string_view flag = value_of(options, "attr-deterministic"); !flag.empty())
    record.fields.values["deterministic"] = flag;
}

class BenchdnnReader {
 public:
  explicit BenchdnnReader(const LayerOptions& options) : options_(options) {
    if (options.folder) folders_.emplace_back(*options.folder);
  }

  void read(const std::vector<SourceLine>& lines) {
    std::string token;
    for (const SourceLine& line : lines) {
      if (depth_ == 0) line_ = line.number;
      for (const std::string_view word : split_words(line.text)) {
        if (word.starts_with('#')) break;
        token += word;
        if (token.ends_with('\\')) {
          token.pop_back();
          continue;
        }
        at_line(line.number,
                [&] { token.starts_with('-') ? read_option(token) : add_layers(token); });
        token.clear();
      }
    }
    if (!token.empty()) {
      reject("line {}: {} ends in a backslash, expected the rest of it", lines.back().number,
             quote(token));
    }
  }

  std::vector<LayerRecord> take() { return std::move(records_); }

 private:
  void read_option(std::string_view token) {
    const std::size_t equals = std::min(token.find('='), token.size());
    const std::string name(token.substr(0, equals).substr(std::min<std::size_t>(2, equals)));
    std::string value(token.substr(std::min(equals + 1, token.size())));
    std::erase_if(value, [](char letter) { return letter == '"' || letter == '\''; });
    const auto is_in = [&](std::string_view names) {
      return std::ranges::count(split_words(names), name) > 0;
    };
    if (name == "reset") {
      lists_.clear();
    } else if (name == "conv" || name == "deconv") {
      is_transposed_ = name == "deconv";
    } else if (name == "batch") {
      include(value);
    } else if (is_in(problem_options)) {
      lists_[name] = value;
      if (value.empty()) lists_.erase(name);
    } else if (!is_in(idle_options) && !token.starts_with("-v")) {
      reject(
          "got {}, which may change the problem, expected --conv, --deconv, --reset, --batch or "
          "--{}",
          quote(token), fmt::join(split_words(problem_options), ", --"));
    }
  }

  void include(const std::string& name) {
    if (folders_.empty()) reject("got --batch, expected it only in a file");
    if (depth_ == most_nested_lists || ++included_ > most_included_lists)
      reject("--batch goes on to {}, expected lists that do not include each other", quote(name));
    const std::filesystem::path path = folders_.back() / name;
    std::error_code error;
    const std::uintmax_t size = std::filesystem::file_size(path, error);
    if (error) reject("cannot read {}: {}", quote(path.string()), error.message());
    included_bytes_ += size;
    if (included_bytes_ > most_layer_list_bytes)
      reject("the lists are longer than {} MiB, expected at most that",
             most_layer_list_bytes >> 20U);
    std::string contents(size, '\0');
    if (!std::ifstream(path, std::ios::binary).read(contents.data(), std::ssize(contents)))
      reject("cannot read {}", quote(path.string()));
    folders_.push_back(path.parent_path());
    ++depth_;
    try {
      read(significant_lines(contents));
    } catch (const InvalidArgument& inner) {
      reject("{}: {}", name, inner.what());
    }
    --depth_;
    folders_.pop_back();
  }

  std::vector<Combination> combinations() {
    std::vector<Combination> all(1);
    for (const auto& [name, list] : lists_) {
      const std::vector<std::string_view> values = split(list, ',');
      check_layer_count(met_ + all.size() * values.size(), line_);
      std::vector<Combination> longer;
      for (const Combination& before : all) {
        for (const std::string_view value : values) longer.emplace_back(before)[name] = value;
      }
      all = std::move(longer);
    }
    check_layer_count(met_ += all.size(), line_);
    return all;
  }

  void add_layers(std::string_view descriptor) {
    for (const Combination& options : combinations()) {
      LayerRecord record = read_descriptor(descriptor, is_transposed_,
                                           parse_integer("--mb", value_of(options, "mb", "0")));
      record.line = line_;
      set_direction(record, options);
      const std::string name = record.name.empty() ? std::string(descriptor) : record.name;
      try {
        set_options(record, options);
      } catch (const InvalidArgument& error) {
        if (!options_.omit) throw;
        options_.omit({name, error.what()});
        continue;
      }
      if (const auto rest = set_post_ops(record, value_of(options, "attr-post-ops")); !rest.empty())
        omit(options_, line_, "the post-ops of " + name,
             fmt::format("got {}, expected sum, then relu, gelu_erf or swish:1", quote(rest)));
      records_.push_back(std::move(record));
    }
  }

  const LayerOptions& options_;
  std::vector<std::filesystem::path> folders_;
  std::size_t depth_ = 0;
  int included_ = 0;
  std::uintmax_t included_bytes_ = 0;
  /// In the outermost list.
  std::size_t line_ = 0;
  bool is_transposed_ = false;
  std::map<std::string, std::string> lists_;
  std::size_t met_ = 0;
  std::vector<LayerRecord> records_;
};

}  // namespace

bool starts_like_benchdnn(std::string_view line) {
  return trim(line).starts_with("--") || starts_like_descriptor(trim(line));
}

std::vector<LayerRecord> read_benchdnn(const std::vector<SourceLine>& lines,
                                       const LayerOptions& options) {
  BenchdnnReader reader(options);
  reader.read(lines);
  return reader.take();
}

}  // namespace faltung
