// A selection with every field settled.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <string>

#include "faltung/engine.hpp"
#include "planner/request.hpp"

namespace faltung {

struct internal::Policy {
  Request request_for(Pass pass) const;
  bool operator==(const Policy&) const = default;

  /// First, so that unequal policies differ at once.
  std::size_t hash = 0;
  Select mode = Select::deferred;
  Retune retune = Request().retune;
  double tuning_seconds = Request().tuning_seconds;
  /// In the order of Pass.
  std::array<std::string, 4> pins = {};
  bool strict = Request().strict;
  std::size_t workspace_per_call = Request().workspace_limit;
  std::shared_ptr<const HostKernel> host = {};
  bool prepares_filter = false;
};

using internal::Policy;
using PolicyPtr = std::shared_ptr<const Policy>;

/// Throws InvalidArgument.
PolicyPtr overlay(const Selection& selection, Policy policy = {});

}  // namespace faltung
