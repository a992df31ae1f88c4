#include "store/base64.hpp"

#include <array>
#include <cstdint>

#include "faltung/error.hpp"

namespace faltung {
namespace {

constexpr std::string_view alphabet =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
constexpr std::uint8_t foreign = 64;

constexpr auto values = [] {
  std::array<std::uint8_t, 256> table{};
  table.fill(foreign);
  for (std::uint8_t value = 0; const char letter : alphabet) table[letter] = value++;
  return table;
}();

}  // namespace

std::string to_base64(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size() / 3 * 4 + 4);
  unsigned pending = 0;
  unsigned bits = 0;
  for (const char byte : bytes) {
    pending = pending << 8U | static_cast<unsigned char>(byte);
    for (bits += 8; bits >= 6; bits -= 6) text += alphabet[pending >> (bits - 6) & 63U];
  }
  if (bits > 0) text += alphabet[pending << (6 - bits) & 63U];
  text.append((4 - text.size() % 4) % 4, '=');
  return text;
}

std::string from_base64(std::string_view text) {
  std::string bytes;
  bytes.reserve(text.size() / 4 * 3);
  unsigned pending = 0;
  unsigned bits = 0;
  for (const char letter : text.substr(0, text.find_last_not_of('=') + 1)) {
    const unsigned value = values[static_cast<unsigned char>(letter)];
    if (value == foreign) throw Error("the binary is not base64");
    pending = pending << 6U | value;
    bits += 6;
    if (bits >= 8) {
      bits -= 8;
      bytes += static_cast<char>(pending >> bits);
    }
  }
  return bytes;
}

}  // namespace faltung
