#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "report.hpp"
#include "terminal.hpp"

namespace faltung::cli {
namespace {

constexpr std::array kind_names{"ranking", "kernel", "unreadable"};

void list(const Store& store, bool json) {
  std::vector<StoredRecord> records = store.list();
  std::ranges::stable_sort(records, {}, [](const StoredRecord& record) {
    return std::tie(record.kind, record.made_for, record.subject);
  });
  Json rows = Json::array();
  std::uint64_t bytes = 0;
  std::string heading;
  for (const StoredRecord& record : records) {
    const char* kind = kind_names[static_cast<std::size_t>(record.kind)];
    bytes += record.bytes;
    if (json) {
      rows.push_back({{"kind", kind},
                      {"path", record.path},
                      {"bytes", record.bytes},
                      {"made_for", record.made_for},
                      {"subject", record.subject},
                      {"pick", record.pick}});
    } else if (record.kind == StoredRecord::Kind::unreadable) {
      print_lines(fmt::format("unreadable {}: {}", record.path, record.subject));
    } else {
      if (const auto next = fmt::format("{}s for {}", kind, record.made_for); next != heading) {
        print_lines(heading = next);
      }
      print_lines(
          fmt::format("  {}{}{}", record.subject, record.pick.empty() ? "" : " # ", record.pick));
    }
  }
  if (json) {
    print_json({{"records", rows}, {"bytes", bytes}});
  } else {
    fmt::print("{} records, {}\n", records.size(), format_bytes(bytes));
  }
}

void report(bool json, const char* done, std::size_t records, std::size_t skipped = 0) {
  if (json) {
    print_json({{done, records}, {"skipped", skipped}});
  } else if (skipped > 0) {
    fmt::print("{} {} records, and skipped {} that cannot be read\n", done, records, skipped);
  } else {
    fmt::print("{} {} records\n", done, records);
  }
}

}  // namespace

int store(Session& session, const StoreArguments& arguments) {
  Store store(arguments.settings,
              arguments.only_chosen_device ? std::optional(device_of(session)) : std::nullopt);
  if (arguments.action == "list") {
    list(store, session.json);
  } else if (arguments.action == "export") {
    const Store::Transfer transfer = store.export_to(arguments.file);
    report(session.json, "exported", transfer.records, transfer.skipped);
  } else if (arguments.action == "import") {
    const Store::Transfer transfer = store.import_from(arguments.file);
    report(session.json, "imported", transfer.records, transfer.skipped);
    if (transfer.skipped > 0) return failure;
  } else {
    report(session.json, "removed",
           arguments.action == "prune" ? store.prune(arguments.max_days) : store.clear());
  }
  return success;
}

}  // namespace faltung::cli
