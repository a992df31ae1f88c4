#include "planner/trial.hpp"

#include "problem/checked.hpp"
#include "problem/element.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"
#include "runtime/host_memory.hpp"

namespace faltung {
namespace {

constexpr std::int64_t margin_bytes = Backend::allocation_alignment;

TrialTensor make_tensor(Backend& backend, Heap& heap, const TensorDesc& desc, Operand operand,
                        bool poisoned, std::uint64_t seed) {
  const auto size = static_cast<std::int64_t>(size_of(desc.dtype));
  const Reach reach = reach_of(desc);
  const std::int64_t skew = desc.alignment % TensorDesc::full_alignment;
  const std::int64_t origin =
      (round_up(-reach.begin * size, margin_bytes) + margin_bytes + skew) / size;
  const std::int64_t elements = origin + reach.end + margin_bytes / size;
  TrialTensor tensor{desc, Memory(heap, checked_mul(elements, size), backend.own_stream()), origin,
                     poisoned ? Pattern::not_a_number(desc.dtype, elements)
                              : Pattern::random(desc.dtype, operand, elements, seed)};
  tensor.pattern.fill(backend, tensor.memory.data(), tensor.memory.size());
  return tensor;
}

// A kernel that reads past an input and multiplies by zero is right only until it meets a NaN
// there.
void poison_margins(Backend& backend, const TrialTensor& tensor) {
  const auto size = static_cast<std::int64_t>(size_of(tensor.desc.dtype));
  const Reach reach = reach_of(tensor.desc);
  poison(backend, tensor.memory.data(), (tensor.origin + reach.begin) * size);
  poison(backend, tensor.address() + reach.end * size, margin_bytes);
}

}  // namespace

Trial::Trial(Backend& backend, Heap& heap, const Problem& problem, std::uint64_t seed)
    : backend_(backend), problem_(problem) {
  for (const Operand operand : all_operands) {
    const TensorDesc* desc = find_operand(problem, operand);
    if (desc == nullptr) continue;
    const bool is_output = operand == output_of(problem.pass());
    const TrialTensor& tensor = operands_[static_cast<std::size_t>(operand)].emplace(
        make_tensor(backend, heap, *desc, operand, is_output && problem.options().beta == 0, seed));
    if (is_output) {
      tensors_.out = tensor.address();
    } else {
      poison_margins(backend, tensor);
      tensors_.*input_slot(operand) = tensor.address();
    }
  }
}

const TrialTensor& Trial::operand(Operand operand) const {
  const auto& tensor = operands_[static_cast<std::size_t>(operand)];
  if (!tensor) throw Error(fmt::format("{} has no {}", to_string(problem_), to_string(operand)));
  return *tensor;
}

const TrialTensor& Trial::output() const { return operand(output_of(problem_.pass())); }

void Trial::redraw(std::uint64_t seed) {
  for (const Operand operand : all_operands) {
    auto& tensor = operands_[static_cast<std::size_t>(operand)];
    if (!tensor || !reads(problem_, operand)) continue;
    tensor->pattern = Pattern::random(tensor->desc.dtype, operand, tensor->pattern.period(), seed);
    tensor->pattern.fill(backend_, tensor->memory.data(), tensor->memory.size());
    poison_margins(backend_, *tensor);
  }
}

std::vector<std::byte> Trial::run_afresh(const Executable& plan, void* workspace) const {
  const Memory& memory = output().memory;
  output().pattern.fill(backend_, memory.data(), memory.size());
  poison(backend_, static_cast<std::byte*>(workspace), plan.workspace_bytes());
  plan.run(tensors_, workspace, backend_.own_stream());
  expect_room_on_host(memory.size());
  std::vector<std::byte> result(memory.size());
  backend_.copy(result.data(), memory.data(), memory.size(), backend_.own_stream());
  return result;
}

double Trial::run_with_nan_bias(const Executable& plan, void* workspace) const {
  const TrialTensor& bias = operand(Operand::bias);
  poison(backend_, bias.memory.data(), bias.memory.size());
  const auto restore = [&] {
    bias.pattern.fill(backend_, bias.memory.data(), bias.memory.size());
    poison_margins(backend_, bias);
  };
  try {
    plan.run(tensors_, workspace, backend_.own_stream());
  } catch (...) {
    restore();
    throw;
  }
  restore();
  return visit_element(problem_.dtype(), [&](auto first) {
    backend_.copy(&first, output().address(), sizeof first, backend_.own_stream());
    return double{ComputeType<decltype(first)>(first)};
  });
}

}  // namespace faltung
