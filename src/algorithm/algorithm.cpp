#include "algorithm/algorithm.hpp"

#include "problem/operands.hpp"

namespace faltung {

std::string_view Algorithm::refusal_to_fuse(const Problem& problem) const {
  if (has_prologue(problem) && !fusions().prologue) return "it takes no prologue";
  if (has_side_outputs(problem) && !fusions().side_outputs) return "it has no side outputs";
  if (has_mixed_types(problem) && !fusions().mixed_types)
    return "it takes one type for all operands";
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
