#include "planner/select/pin.hpp"

#include "problem/checked.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

// Also bounds how deeply a name nests.
constexpr std::size_t longest_name = 1000;

[[noreturn]] void reject_name(std::string_view text) {
  reject("the algorithm is {}, expected a name such as cudnn, cudnn:eng28 or pad(cudnn)",
         quote(text));
}

}  // namespace

Pin::Pin(std::string_view text) : text(text) {
  const std::string_view head = text.substr(0, text.find('('));
  const std::size_t colon = head.find(':');
  algorithm = head.substr(0, colon);
  if (colon != std::string_view::npos) config = head.substr(colon + 1);
  if (text.size() > longest_name || (algorithm.empty() && !text.empty()) ||
      head.find_first_of(") \t\n") != std::string_view::npos) {
    reject_name(text);
  }
  std::size_t depth = 0;
  std::size_t start = 0;
  for (std::size_t at = head.size(); at < text.size(); ++at) {
    if (depth == 0 && text[at] != '(') reject_name(text);
    if (text[at] == '(' && depth++ == 0) start = at + 1;
    if (text[at] == ')' && --depth == 0) parts.push_back(Pin(text.substr(start, at - start)).text);
  }
  if (depth != 0) reject_name(text);
}

std::string Pin::for_part(std::string_view rewrite, std::size_t index) const {
  if (rewrite != algorithm) return index == 0 ? text : "";
  return index < parts.size() ? parts[index] : "";
}

}  // namespace faltung
