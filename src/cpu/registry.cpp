#include "cpu/algorithms/algorithms.hpp"
#include "cpu/cpu.hpp"

namespace faltung::cpu {

Registry make_registry() {
  Registry registry;
  registry.push_back(make_implicit_gemm());
  registry.push_back(make_simple());
  return registry;
}

}  // namespace faltung::cpu
