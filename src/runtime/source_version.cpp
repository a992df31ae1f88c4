#include "runtime/source_version.hpp"

#include "faltung/error.hpp"
#include "runtime/digest.hpp"

namespace faltung {

std::string source_version(std::initializer_list<std::string_view> prefixes,
                           std::string_view base) {
  std::string all(base);
  for (const std::string_view prefix : prefixes) {
    const std::size_t before = all.size();
    for (const auto& [path, digest] : source_digests()) {
      if (path.starts_with(prefix)) all += digest;
    }
    if (all.size() == before) throw Error(fmt::format("no source starts with {}", prefix));
  }
  return hex_digest_of(all);
}

}  // namespace faltung
