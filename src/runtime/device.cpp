#include "faltung/device.hpp"

#include <algorithm>

#include "problem/checked.hpp"
#include "problem/text.hpp"

namespace faltung {

Device Device::parse(std::string_view text) {
  if (text == "cpu") return cpu();
  if (text == "cuda") return cuda();
  constexpr std::string_view prefix = "cuda:";
  const std::string_view index = text.substr(std::min(text.size(), prefix.size()));
  if (!text.starts_with(prefix) || index.empty() || index.size() > 4 ||
      index.find_first_not_of("0123456789") != std::string_view::npos) {
    reject("the device is {}, expected cpu, cuda or cuda:N", quote(text));
  }
  return cuda(static_cast<int>(parse_integer("the device", index)));
}

std::string to_string(Device device) {
  return device.kind == Device::Kind::cpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

}  // namespace faltung
