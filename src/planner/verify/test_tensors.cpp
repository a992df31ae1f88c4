#include "planner/verify/test_tensors.hpp"

#include "problem/checked.hpp"
#include "problem/element.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"
#include "runtime/host_memory.hpp"

namespace faltung {
namespace {

constexpr std::int64_t margin_bytes = Backend::allocation_alignment;

TestTensor make_tensor(Backend& backend, Heap& heap, const TensorDesc& desc, Operand operand,
                       bool poisoned, std::uint64_t seed) {
  const auto size = static_cast<std::int64_t>(size_of(desc.dtype));
  const Reach reach = reach_of(desc);
  const std::int64_t skew = desc.alignment % TensorDesc::full_alignment;
  const std::int64_t origin =
      (round_up(-reach.begin * size, margin_bytes) + margin_bytes + skew) / size;
  const std::int64_t elements = origin + reach.end + margin_bytes / size;
  TestTensor tensor{desc, Memory(heap, checked_mul(elements, size), backend.own_stream()), origin,
                    poisoned ? Pattern::not_a_number(desc.dtype, elements)
                             : Pattern::random(desc.dtype, operand, elements, seed)};
  tensor.pattern.fill(backend, tensor.memory.data(), tensor.memory.size());
  return tensor;
}

// A kernel that reads past an input and multiplies by zero is right only until it meets a NaN
// there.
void poison_margins(Backend& backend, const TestTensor& tensor) {
  const auto size = static_cast<std::int64_t>(size_of(tensor.desc.dtype));
  const Reach reach = reach_of(tensor.desc);
  poison(backend, tensor.memory.data(), (tensor.origin + reach.begin) * size);
  poison(backend, tensor.address() + reach.end * size, margin_bytes);
}

}  // namespace

TestTensors::TestTensors(Backend& backend, Heap& heap, const Problem& problem, std::uint64_t seed)
    : backend_(backend), problem_(problem), seed_(seed) {
  for (const OperandEntry& entry : problem.operands()) {
    const bool is_poisoned = entry.is_written() && problem.options().beta == 0;
    const TestTensor& tensor = operands_[static_cast<std::size_t>(entry.operand)].emplace(
        make_tensor(backend, heap, entry.desc, entry.operand, is_poisoned, seed));
    if (!entry.is_written()) poison_margins(backend, tensor);
    tensors_.set_address(entry, tensor.address());
  }
}

const TestTensor& TestTensors::operand(Operand operand) const {
  const auto& tensor = operands_[static_cast<std::size_t>(operand)];
  if (!tensor) throw Error(fmt::format("{} has no {}", to_string(problem_), to_string(operand)));
  return *tensor;
}

const TestTensor& TestTensors::output() const { return operand(output_of(problem_.pass())); }

void TestTensors::refill(const PatternFor& pattern_for) {
  for (const OperandEntry& entry : problem_.operands()) {
    auto& tensor = operands_[static_cast<std::size_t>(entry.operand)];
    if (!tensor || (entry.is_written() && problem_.options().beta == 0)) continue;
    tensor->pattern = pattern_for(entry, tensor->pattern.period());
    tensor->pattern.fill(backend_, tensor->memory.data(), tensor->memory.size());
    if (!entry.is_written()) poison_margins(backend_, *tensor);
  }
}

void TestTensors::redraw(std::uint64_t seed) {
  seed_ = seed;
  refill([&](const OperandEntry& entry, std::int64_t elements) {
    return Pattern::random(entry.desc.dtype, entry.operand, elements, seed);
  });
}

void TestTensors::run_afresh(const Executable& plan, void* workspace) const {
  for (const OperandEntry& entry : problem_.operands()) {
    const TestTensor& tensor = operand(entry.operand);
    if (entry.is_written())
      tensor.pattern.fill(backend_, tensor.memory.data(), tensor.memory.size());
  }
  poison(backend_, static_cast<std::byte*>(workspace), plan.workspace_bytes());
  plan.run(tensors_, workspace, backend_.own_stream());
}

std::vector<std::byte> TestTensors::download(const TestTensor& tensor) const {
  expect_room_on_host(tensor.memory.size());
  std::vector<std::byte> bytes(tensor.memory.size());
  backend_.copy(bytes.data(), tensor.memory.data(), bytes.size(), backend_.own_stream());
  return bytes;
}

void TestTensors::spoil(Operand which, const Dims& index, double value) {
  const TestTensor& tensor = operand(which);
  const std::size_t size = size_of(tensor.desc.dtype);
  Pattern::constant(tensor.desc.dtype, 1, value)
      .fill(backend_, tensor.memory.data() + tensor.offset_of(index) * size, size);
}

}  // namespace faltung
