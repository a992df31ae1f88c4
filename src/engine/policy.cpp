#include "engine/policy.hpp"

#include "planner/select/pin.hpp"
#include "problem/checked.hpp"

namespace faltung {

Request Policy::request_for(Pass pass) const {
  return {mode == Select::deferred ? Select::tune : mode,
          retune,
          tuning_seconds,
          pins[static_cast<std::size_t>(pass)],
          strict,
          workspace_per_call,
          host,
          prepares_filter && pass <= Pass::backward_data,
          mode == Select::tune || mode == Select::exhaustive};
}

PolicyPtr overlay(const Selection& selection, Policy policy) {
  policy.mode = selection.mode.value_or(policy.mode);
  policy.retune = selection.retune.value_or(policy.retune);
  policy.tuning_seconds = selection.tuning_seconds.value_or(policy.tuning_seconds);
  policy.strict = selection.strict.value_or(policy.strict);
  policy.workspace_per_call = selection.workspace_per_call.value_or(policy.workspace_per_call);
  policy.prepares_filter = selection.prepares_filter.value_or(policy.prepares_filter);
  if (selection.host) policy.host = selection.host;
  if (policy.host && !policy.host->bind)
    reject("the host's kernel has no bind, expected a function");
  if (policy.mode > Select::deferred) {
    reject("mode is number {}, expected heuristic, tune, exhaustive or deferred",
           static_cast<int>(policy.mode));
  }
  if (policy.retune > Retune::always) {
    reject("retune is number {}, expected never, when_far or always",
           static_cast<int>(policy.retune));
  }
  if (!(policy.tuning_seconds >= 0)) {
    reject("tuning_seconds is {}, expected 0 or more", policy.tuning_seconds);
  }
  policy.hash = policy.workspace_per_call * 31 + static_cast<std::size_t>(policy.mode);
  const Pins& pins = selection.pins;
  auto* name = policy.pins.data();
  for (const auto* pin :
       {&pins.forward, &pins.backward_data, &pins.backward_filter, &pins.backward_bias}) {
    if (!pin->empty()) *name = *pin == "auto" ? "" : Pin(*pin).text;
    policy.hash = policy.hash * 31 + std::hash<std::string>()(*name++);
  }
  return std::make_shared<const Policy>(std::move(policy));
}

}  // namespace faltung
