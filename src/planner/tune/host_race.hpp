// The last round of a selection: the engine's pick against the kernel of the framework that embeds
// it. That kernel allocates and may wait, so it cannot run in a graph or as a rewrite's part.
#pragma once

#include "planner/select/rankings.hpp"

namespace faltung {

/// The host's kernel does not take the problem, and has written nothing.
class HostRefusal : public Error {
 public:
  using Error::Error;
};

bool races_host(const Problem& problem, const Request& request);

/// The host's kernel, untimed and unchecked: it does what the program did without the engine.
Pick untuned_host(const DeviceContext& context, const Problem& problem, const Request& request);

/// Sets the pick's rival, and makes the host's kernel the pick where it wins. The result is a
/// ranking of its own, under the host's name. Without one, and without a way to time, `pick` stays.
void race_host(const DeviceContext& context, Rankings& rankings, const Problem& problem,
               const Request& request, Pick& pick);

}  // namespace faltung
