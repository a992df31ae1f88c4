// The readers of each layer format. They only translate to fields; parse_layers makes the problems.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "faltung/layers.hpp"
#include "problem/checked.hpp"
#include "problem/fields.hpp"

namespace faltung {

struct SourceLine {
  std::size_t number = 0;
  std::string_view text;
};

struct LayerRecord {
  std::size_t line = 0;
  std::string name = {};
  std::string family = {};
  Fields fields = {};
  std::optional<std::int64_t> cpu_batch = {};
  /// For fields that name no operation. Empty for the usual three.
  std::vector<Pass> passes = {};
  /// The fields are those of the convolution that the layer transposes, and the passes its own.
  bool is_transposed = false;

  void set(const char* field, std::string_view value) {
    fields.values.insert_or_assign(field, std::string(value));
  }
};

/// Without a byte-order mark, blank lines and comment lines.
std::vector<SourceLine> significant_lines(std::string_view contents);

/// Of a program's output, what follows the marker in each line that has it outside a comment.
std::vector<SourceLine> lines_after(std::string_view marker, std::string_view contents);

/// Tells the caller, or throws if it does not listen.
void omit(const LayerOptions& options, std::size_t line, std::string name, std::string reason);

/// Gathers the distinct layers of a log, and leaves out those that cannot be read.
class LoggedLayers {
 public:
  explicit LoggedLayers(const LayerOptions& options) : options_(options) {}

  /// `read` may throw InvalidArgument.
  void add(std::size_t line, const std::function<LayerRecord()>& read);
  std::vector<LayerRecord> take() { return std::move(records_); }

 private:
  const LayerOptions& options_;
  std::set<std::string> seen_;
  std::vector<LayerRecord> records_;
};

/// Runs `work`, and puts the line's number before the message of any error in the input.
template <class Work>
auto at_line(std::size_t number, const Work& work) {
  try {
    return work();
  } catch (const InvalidArgument& error) {
    reject("line {}: {}", number, error.what());
  }
}

/// Each layer takes a few kilobytes of memory.
inline void check_layer_count(std::size_t count, std::size_t line) {
  constexpr std::size_t most = 250'000;
  if (count > most)
    reject("line {}: the list goes on, expected at most {} rows or layers", line, most);
}

bool is_table_header(std::string_view line);
/// The first line is the header.
std::vector<LayerRecord> read_table(const std::vector<SourceLine>& lines);

bool starts_like_benchdnn(std::string_view line);
std::vector<LayerRecord> read_benchdnn(const std::vector<SourceLine>& lines,
                                       const LayerOptions& options);

/// Each gives nothing for contents that are not its log.
using LogRecords = std::optional<std::vector<LayerRecord>>;
LogRecords read_onednn_log(std::string_view contents, const LayerOptions& options);
LogRecords read_miopen_log(std::string_view contents, const LayerOptions& options);
LogRecords read_cudnn_log(std::string_view contents, const LayerOptions& options);

}  // namespace faltung
