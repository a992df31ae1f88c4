#include "algorithm/algorithm.hpp"

#include <array>

namespace faltung {

std::string_view Algorithm::refusal_to_fuse(const Problem& problem) const {
  using Refusal = std::pair<bool BlockParts::*, std::string_view>;
  constexpr auto refusals = std::to_array<Refusal>(
      {{&BlockParts::input_activation, "it takes no prologue"},
       {&BlockParts::padding_mode, "it pads only with zeros"},
       {&BlockParts::gather, "it neither joins nor upsamples"},
       {&BlockParts::input_affine, "it takes no input scale or shift"},
       {&BlockParts::scale, "it takes no scale"},
       {&BlockParts::addend, "it takes no addend"},
       {&BlockParts::norm, "it takes no norm"},
       {&BlockParts::statistics, "it gives no statistics"},
       {&BlockParts::activation_gradient, "it takes no activation's gradient"},
       {&BlockParts::bias_gradient, "it has no side outputs"},
       {&BlockParts::mixed_types, "it takes one type for all operands"},
       {&BlockParts::wide_bias, "it takes a bias only in the type of the factors"}});
  const BlockParts wanted = block_parts(problem);
  const BlockParts taken = fusions();
  for (const auto& [part, refusal] : refusals) {
    if (wanted.*part && !(taken.*part)) return refusal;
  }
  return "";
}

Offer Algorithm::offer(const Problem& problem) const {
  const std::string_view refusal = refusal_to_fuse(problem);
  return refusal.empty() ? make_offer(problem) : refuse(std::string(refusal));
}

std::optional<Config> Algorithm::find_config(const Problem& problem, std::string_view name) const {
  return refusal_to_fuse(problem).empty() ? make_config(problem, name) : std::nullopt;
}

}  // namespace faltung
