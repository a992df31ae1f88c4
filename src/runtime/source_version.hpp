// Versions that follow the code, so that stored times and verdicts outlive any edit but one to the
// sources that they were made with.
#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace faltung {

struct SourceDigest {
  /// Under src/.
  std::string_view path;
  /// Of its code, without comments.
  std::string_view digest;
};

/// The build generates this function.
std::span<const SourceDigest> source_digests();

/// A digest of `base` and of the files whose paths start with one of `prefixes`. Throws Error for a
/// prefix that no file has.
std::string source_version(std::initializer_list<std::string_view> prefixes,
                           std::string_view base = {});

}  // namespace faltung
