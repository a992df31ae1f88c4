// Short stand-ins for long texts. They are part of the store's format, so they never change.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace faltung {

/// 64-bit FNV-1a. It detects accidents, not forgery.
constexpr std::uint64_t digest_of(std::string_view text) {
  std::uint64_t state = 0xcbf29ce484222325U;
  for (const char letter : text)
    state = (state ^ static_cast<unsigned char>(letter)) * 0x100000001b3U;
  return state;
}

inline std::string hex_digest_of(std::string_view text) {
  return fmt::format("{:016x}", digest_of(text));
}

}  // namespace faltung
