#include "store/record.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "problem/checked.hpp"
#include "problem/text.hpp"
#include "runtime/digest.hpp"
#include "store/base64.hpp"

namespace faltung {
namespace {

using Json = nlohmann::json;

constexpr std::array<std::string_view, 3> effort_names{"heuristic", "tune", "exhaustive"};
constexpr std::array<std::string_view, 5> outcome_names{"untimed", "timed", "over_budget", "failed",
                                                        "barred"};
// Printing JSON recurses, so a file of brackets would overflow the stack.
constexpr int most_depth = 8;

template <class Enum, std::size_t Count>
Enum named(const std::array<std::string_view, Count>& names, const Json& value) {
  const auto found = std::ranges::find(names, value.get<std::string>());
  if (found == names.end()) throw Error("it holds the unknown word " + quote(value.dump()));
  return static_cast<Enum>(found - names.begin());
}

Json parse(std::string_view text) {
  return Json::parse(text, [](int depth, Json::parse_event_t, const Json&) {
    if (depth > most_depth) throw Error("it is nested too deeply");
    return true;
  });
}

std::string print(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string seal(std::string_view kind, Json fields) {
  fields["format"] = store_format;
  fields["kind"] = kind;
  fields["checksum"] = hex_digest_of(print(fields));
  return print(fields) + "\n";
}

// Times are integers, so that the checksum does not depend on how a real number is printed.
Json json_of(const CandidateRecord& record) {
  Json json{{"algorithm", record.algorithm},
            {"config", record.config},
            {"parts", record.parts},
            {"outcome", outcome_names[static_cast<std::size_t>(record.outcome)]},
            {"nanoseconds", std::llround(record.seconds * 1e9)},
            {"workspace_bytes", record.workspace_bytes},
            {"deterministic", record.deterministic},
            {"half_accumulation", record.half_accumulation},
            {"checked", record.checked_by > 0},
            {"reason", record.reason}};
  if (record.checked_by > 1) json["checker"] = record.checked_by;
  if (record.is_disturbed) json["disturbed"] = true;
  if (!record.version.empty()) json["version"] = record.version;
  if (!record.checked_kernels.empty()) json["kernels"] = record.checked_kernels;
  return json;
}

std::uint64_t count_at(const Json& json, const char* field) {
  if (!json.at(field).is_number_unsigned()) throw Error(fmt::format("its {} is no count", field));
  return json.at(field);
}

CandidateRecord candidate_of(const Json& json) {
  const std::uint64_t checker = json.contains("checker") ? count_at(json, "checker") : 1;
  return {json.at("algorithm"),
          json.at("config"),
          json.at("parts"),
          named<Outcome>(outcome_names, json.at("outcome")),
          static_cast<double>(count_at(json, "nanoseconds")) / 1e9,
          count_at(json, "workspace_bytes"),
          json.at("deterministic"),
          json.at("half_accumulation"),
          json.at("checked").get<bool>() ? checker : 0,
          json.at("reason"),
          json.value("disturbed", false),
          json.value("version", ""),
          json.value("kernels", std::vector<std::string>())};
}

Ranking ranking_of(const Json& json) {
  Ranking ranking{{{json.at("device"), json.at("layer"), json.at("pin")}, json.at("problem"), {}},
                  named<Select>(effort_names, json.at("effort"))};
  for (const Json& size : json.at("sizes")) {
    if (!size.is_number_unsigned()) throw Error("one of its sizes is no count");
    ranking.key.sizes.push_back(size);
  }
  for (const Json& candidate : json.at("candidates")) {
    ranking.candidates.push_back(candidate_of(candidate));
  }
  return ranking;
}

}  // namespace

std::string_view to_string(Select mode) {
  return mode == Select::deferred ? "deferred" : effort_names.at(static_cast<std::size_t>(mode));
}

std::string join_name(std::string_view algorithm, std::string_view config) {
  const bool joins = config.empty() || config.starts_with('(');
  return fmt::format("{}{}{}", algorithm, joins ? "" : ":", config);
}

std::string encode(const Ranking& ranking) {
  Json candidates = Json::array();
  for (const CandidateRecord& record : ranking.candidates) candidates.push_back(json_of(record));
  const RankingKey& key = ranking.key;
  return seal("ranking", {{"device", key.layer.device},
                          {"layer", key.layer.layer},
                          {"pin", key.layer.pin},
                          {"problem", key.problem},
                          {"sizes", key.sizes},
                          {"effort", to_string(ranking.effort)},
                          {"candidates", std::move(candidates)}});
}

std::string encode(const StoredKernel& kernel) {
  return seal("kernel", {{"compiler", kernel.key.compiler},
                         {"name", kernel.key.name},
                         {"source", kernel.key.source},
                         {"binary", to_base64(kernel.binary)}});
}

Record decode(std::string_view text) {
  try {
    Json json = parse(text);
    if (const std::uint64_t format = count_at(json, "format"); format != store_format) {
      return Unreadable{fmt::format("it has format {}, expected {}", format, store_format),
                        format > store_format};
    }
    const std::string checksum = json.at("checksum");
    json.erase("checksum");
    if (checksum != hex_digest_of(print(json))) return Unreadable{"its checksum is wrong"};
    if (json.at("kind") == "ranking") return ranking_of(json);
    if (json.at("kind") != "kernel") return Unreadable{"it is no ranking and no kernel"};
    return StoredKernel{{json.at("compiler"), json.at("name"), json.at("source")},
                        from_base64(json.at("binary").get_ref<const std::string&>())};
  } catch (const Json::parse_error&) {
    return Unreadable{"it is not complete JSON"};
  } catch (const Json::exception& error) {
    return Unreadable{error.what()};
  } catch (const Error& error) {
    return Unreadable{error.what()};
  }
}

std::string encode_export_header(std::size_t records) {
  return print({{"format", store_format}, {"kind", "export"}, {"records", records}}) + "\n";
}

std::size_t decode_export_header(std::string_view line) {
  std::uint64_t format = 0;
  try {
    const Json json = parse(line);
    if (json.at("kind") == "export") format = count_at(json, "format");
    if (format == store_format) return count_at(json, "records");
  } catch (const std::exception&) {
    format = 0;
  }
  if (format > store_format) reject("it has format {}, expected {}", format, store_format);
  reject("it starts with {}, expected a file that store export wrote", quote(line));
}

}  // namespace faltung
