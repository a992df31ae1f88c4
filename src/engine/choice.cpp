#include "engine/choice.hpp"

#include <algorithm>

namespace faltung {
namespace {

// Doubles each time that the pick is still provisional, so that trying again costs ever less.
constexpr std::int64_t first_retry_interval = 256;

}  // namespace

Countdown countdown_from(std::int64_t calls) {
  return std::make_shared<std::atomic<std::int64_t>>(calls);
}

void retry_later(Choice& choice, const Choice* stale) {
  const std::int64_t doubled = stale == nullptr ? 0 : 2 * stale->retry_interval;
  choice.retry_interval = std::clamp(doubled, first_retry_interval, std::int64_t{1} << 40);
  choice.calls_left = countdown_from(choice.retry_interval);
}

std::shared_ptr<Choice> choice_of(const Problem& problem, const Request& request,
                                  const Pick& pick) {
  const bool has_no_fallback =
      problem.options().math.deterministic || (request.strict && !request.pin.empty());
  auto choice = std::make_shared<Choice>(
      Choice{pick.plan, candidate_of(pick.record, pick.is_estimated), request,
             has_no_fallback ? firm_claim_for(problem) : Claim::modest, pick.is_fallback});
  if (pick.rival) choice->rival = rival_of(pick);
  if (pick.is_provisional) retry_later(*choice, nullptr);
  return choice;
}

}  // namespace faltung
