#include <fmt/core.h>

#include "report.hpp"
#include "terminal.hpp"

namespace faltung::cli {

int devices(Session& session, bool only_chosen) {
  Json list = Json::array();
  for (const DeviceInfo& info :
       only_chosen ? std::vector{device_of(session)} : session.engine.devices()) {
    if (session.json) {
      list.push_back({{"device", to_string(info.device)},
                      {"name", info.name},
                      {"memory_bytes", info.memory_bytes}});
      for (const auto& [label, value] : info.details) list.back()["details"][label] = value;
      continue;
    }
    print_lines(fmt::format("{}: {}, {}", to_string(info.device), info.name,
                            format_bytes(info.memory_bytes)));
    for (const auto& [label, value] : info.details)
      print_lines(fmt::format("  {}: {}", label, value));
  }
  if (session.json) print_json({{"devices", list}});
  return success;
}

}  // namespace faltung::cli
