#include "engine/plan_state.hpp"

namespace faltung {

ChoicePtr Plan::State::running(DeviceState& serving) const {
  const ChoicePtr& first = with_own_filter ? with_own_filter : choice;
  const int present = serving.backend->threads();
  if (present <= threads || (with_own_filter && !plain_filter)) return first;
  auto& [mutex, known] = widest->get();
  std::unique_lock lock(mutex);
  if (present <= known.threads) return known.choice;
  lock.unlock();
  ChoicePtr wider = serving.plan_cache.for_present_threads(*choice, problem);
  try {
    if (wider && plain_filter)
      wider = serving.with_filter(problem, *wider, plain_filter->data(), {});
  } catch (const OutOfMemory&) {
    wider = nullptr;
  }
  Running made{present, wider ? wider : first};
  lock.lock();
  std::swap(known, made);
  return known.choice;
}

}  // namespace faltung
