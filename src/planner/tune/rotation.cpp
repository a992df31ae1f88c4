#include "planner/tune/rotation.hpp"

#include "problem/operands.hpp"

namespace faltung {

void Rotation::outgrow_cache(std::size_t most_sets) {
  const Problem& problem = test_tensors_.problem();
  const double wanted_bytes = 3 * double(backend_.cache_bytes_to_defeat());
  while (size() < most_sets && double(size()) * operand_bytes(problem) < wanted_bytes) {
    Tensors set;
    for (const OperandEntry& entry : problem.operands()) {
      const TestTensor& original = test_tensors_.operand(entry.operand);
      const Memory& from = original.memory;
      const Memory& to = copies_.emplace_back(heap_, from.size(), backend_.own_stream());
      backend_.copy(to.data(), from.data(), from.size(), backend_.own_stream());
      set.set_address(entry, to.data() + (original.address() - from.data()));
    }
    sets_.push_back(set);
  }
}

}  // namespace faltung
