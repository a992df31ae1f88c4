// What the conformance tests of the CPU's algorithms share.
#pragma once

#include "conformance/harness.hpp"
#include "cpu/cpu.hpp"
#include "support/simd_target.hpp"
#include "support/tier.hpp"

namespace faltung::test {

inline Registry only(std::string_view algorithm) {
  Registry registry = cpu::make_registry();
  std::erase_if(registry, [&](const auto& one) { return one->name() != algorithm; });
  return registry;
}

/// cpu_test.cpp instantiates it.
class SimdTarget : public OnSimdTarget {
 protected:
  // The targets share their source, so the machine's best takes the most problems.
  int share_of(int problems) const {
    return is_huge_tier() ? problems : std::max(9, problems / (is_best ? 5 : 16));
  }

  const bool is_best = GetParam() == hwy::SupportedAndGeneratedTargets().front();
  std::unique_ptr<Backend> backend = cpu::make_backend();
  Harness harness{*backend, cpu::make_registry()};
};

}  // namespace faltung::test
