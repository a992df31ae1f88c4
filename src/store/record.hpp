// What the store holds, and its text in version 1 of the format. See docs/store.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "faltung/settings.hpp"
#include "runtime/kernel_cache.hpp"

namespace faltung {

inline constexpr int store_format = 1;

/// Rankings that can stand in for each other share all three.
struct LayerKey {
  /// Backend::fingerprint.
  std::string device;
  /// The problem's text without its batch and image size.
  std::string layer;
  std::string pin;

  bool operator==(const LayerKey&) const = default;
};

struct RankingKey {
  LayerKey layer;
  std::string problem;
  /// The batch, then the image's size on each axis.
  std::vector<std::int64_t> sizes;

  bool operator==(const RankingKey&) const = default;
};

enum class Outcome : std::uint8_t {
  /// Passed over, or not reached.
  untimed,
  timed,
  over_budget,
  /// It refused the problem, or failed to plan or to run.
  failed,
  /// Its results were wrong.
  barred,
};

/// How one candidate did.
struct CandidateRecord {
  std::string algorithm;
  std::string config = {};
  /// The picks for a rewrite's parts, each in parentheses.
  std::string parts = {};
  Outcome outcome = Outcome::untimed;
  double seconds = 0;
  std::size_t workspace_bytes = 0;
  bool deterministic = true;
  bool half_accumulation = false;
  /// The version of the check that it passed on this problem, or 0.
  std::uint64_t checked_by = 0;
  std::string reason = {};
  /// Its time is not final: other work held up all its samples, or its code has changed since.
  bool is_disturbed = false;
  /// That of its algorithm, and then those of its parts.
  std::string version = {};
  /// A digest for each set of GPU kernels with which it has taken the check.
  std::vector<std::string> checked_kernels = {};
};

/// "repack:nhwc(cudnn:eng28)", from "repack" and "nhwc(cudnn:eng28)".
std::string join_name(std::string_view algorithm, std::string_view config);
inline std::string name_of(const CandidateRecord& record) {
  return join_name(record.algorithm, record.config + record.parts);
}

struct Ranking {
  RankingKey key;
  /// With heuristic, at most one was timed, or it is kept for what it bars.
  Select effort = Select::heuristic;
  /// The timed ones by time, then the others.
  std::vector<CandidateRecord> candidates = {};
};

struct StoredKernel {
  KernelKey key;
  std::string binary;
};

struct Unreadable {
  std::string reason;
  bool is_newer = false;
};

using Record = std::variant<Unreadable, Ranking, StoredKernel>;

/// One line of JSON.
std::string encode(const Ranking& ranking);
std::string encode(const StoredKernel& kernel);
/// Takes any bytes.
Record decode(std::string_view text);

/// The first line of an exported file, and the count of records that it announces. The second
/// throws InvalidArgument for any other line.
std::string encode_export_header(std::size_t records);
std::size_t decode_export_header(std::string_view line);

}  // namespace faltung
