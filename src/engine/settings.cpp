// Reads settings from text and from the environment.
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <memory>
#include <system_error>

#include "engine/engine_context.hpp"
#include "problem/checked.hpp"
#include "problem/text.hpp"
#include "runtime/environment.hpp"

namespace faltung {
namespace {

// Removes the number from the front of `text`.
std::optional<double> take_amount(std::string_view& text) {
  double amount = 0;
  const char* const first = text.data();
  const auto [stop, error] = std::from_chars(first, first + text.size(), amount);
  text = trim(text.substr(stop - first));
  return error == std::errc() && amount >= 0 ? std::optional(amount) : std::nullopt;
}

std::optional<std::size_t> read_bytes(std::string_view text) {
  const std::optional<double> amount = take_amount(text);
  const std::string unit = lower_case(text);
  double scale = 1;
  for (const std::string prefix : {"", "k", "m", "g", "t"}) {
    const bool matches = unit == prefix || unit == prefix + "b" || unit == prefix + "ib";
    if (amount && matches && *amount * scale < 0x1p63)
      return static_cast<std::size_t>(*amount * scale);
    scale *= 1024;
  }
  return std::nullopt;
}

Select select_named(std::string_view text) {
  for (const Select mode :
       {Select::heuristic, Select::tune, Select::exhaustive, Select::deferred}) {
    if (lower_case(trim(text)) == to_string(mode)) return mode;
  }
  reject("FALTUNG_SELECT is {}, expected heuristic, tune, exhaustive or deferred", quote(text));
}

Telemetry::Sink sink_named(const std::string& name) {
  if (name == "0") return {};
  std::shared_ptr<std::FILE> file(stderr, [](std::FILE*) {});
  if (name != "1" && name != "stderr") {
    std::FILE* opened = std::fopen(name.c_str(), "ae");
    if (opened == nullptr) {
      reject("FALTUNG_LOG is {}, expected 0, 1 or a file that can be written: {}", quote(name),
             std::generic_category().message(errno));
    }
    file.reset(opened, [](std::FILE* owned) { std::fclose(owned); });
  }
  // One write for each line, so that processes can share the file.
  return [file](std::string_view line) {
    std::fputs((std::string(line) + '\n').c_str(), file.get());
    std::fflush(file.get());
  };
}

}  // namespace

WorkspaceLimit WorkspaceLimit::parse(std::string_view text) {
  std::string_view rest = trim(text);
  if (const auto bytes = read_bytes(rest)) return {bytes};
  const std::optional<double> percent = take_amount(rest);
  if (percent && *percent <= 100) {
    if (rest == "%") return {.share_of_free = *percent / 100};
    if (const auto reserve = rest.starts_with("%-") ? read_bytes(rest.substr(2)) : std::nullopt) {
      return {{}, *percent / 100, *reserve};
    }
  }
  reject(
      "the workspace limit is {}, expected bytes such as 512M, or a share of free memory such as "
      "10% or 50%-1G",
      quote(text));
}

Settings complete(Settings settings) {
  if (const auto text = environment("FALTUNG_SELECT"); text && !settings.selection.mode) {
    settings.selection.mode = select_named(*text);
  }
  if (const auto text = environment("FALTUNG_WORKSPACE_LIMIT"); text && !settings.workspace_limit) {
    try {
      settings.workspace_limit = WorkspaceLimit::parse(*text);
    } catch (const InvalidArgument& error) {
      reject("FALTUNG_WORKSPACE_LIMIT: {}", error.what());
    }
  }
  if (const auto text = environment("FALTUNG_LOG"); text && !settings.log) {
    settings.log = sink_named(*text);
  }
  if (const double share = settings.workspace_limit.value_or(WorkspaceLimit()).share_of_free;
      std::isnan(share) || share < 0 || share > 1) {
    reject("share_of_free is {}, expected a number from 0 to 1", share);
  }
  if (settings.warmup_calls < 0)
    reject("warmup_calls is {}, expected 0 or more", settings.warmup_calls);
  if (settings.max_plans == 0) reject("max_plans is 0, expected 1 or more");
  if (!settings.allocator.allocate != !settings.allocator.release) {
    reject("the allocator has one function, expected both allocate and release");
  }
  return settings;
}

}  // namespace faltung
