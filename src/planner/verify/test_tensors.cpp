#include "planner/verify/test_tensors.hpp"

#include "planner/verify/spot_reference.hpp"
#include "problem/checked.hpp"
#include "problem/element.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"

namespace faltung {
namespace {

constexpr std::int64_t margin_bytes = Backend::allocation_alignment;

bool is_overwritten(const Problem& problem, const OperandEntry& entry) {
  return entry.is_written() && (problem.options().beta == 0 || is_summary(entry.operand));
}

std::int64_t elements_of(const TensorDesc& desc, std::int64_t origin) {
  return origin + reach_of(desc).end + margin_bytes / std::int64_t(size_of(desc.dtype));
}

TestTensor lay_out(const TensorDesc& desc, Operand operand, bool poisoned, std::uint64_t seed) {
  const auto size = static_cast<std::int64_t>(size_of(desc.dtype));
  const std::int64_t skew = desc.alignment % TensorDesc::full_alignment;
  const std::int64_t origin =
      (round_up(-reach_of(desc).begin * size, margin_bytes) + margin_bytes + skew) / size;
  const std::int64_t elements = elements_of(desc, origin);
  return {desc,
          {},
          origin,
          poisoned ? Pattern::not_a_number(desc.dtype, elements)
                   : Pattern::random(desc.dtype, operand, elements, seed)};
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

TestTensors::TestTensors(const Problem& problem, std::uint64_t seed,
                         std::shared_ptr<References> references)
    : problem_(problem),
      seed_(seed),
      references_(references ? std::move(references) : std::make_shared<References>()) {
  for (const OperandEntry& entry : problem.operands()) {
    operands_[static_cast<std::size_t>(entry.operand)] =
        lay_out(entry.desc, entry.operand, is_overwritten(problem, entry), seed);
  }
}

TestTensors::TestTensors(Backend& backend, Heap& heap, const Problem& problem, std::uint64_t seed,
                         std::shared_ptr<References> references)
    : TestTensors(problem, seed, std::move(references)) {
  backend_ = &backend;
  for (const OperandEntry& entry : problem.operands()) {
    auto& tensor = operands_[static_cast<std::size_t>(entry.operand)];
    if (!tensor) continue;
    const std::int64_t bytes = checked_mul(elements_of(entry.desc, tensor->origin),
                                           static_cast<std::int64_t>(size_of(entry.desc.dtype)));
    tensor->memory = Memory(heap, bytes, backend.own_stream());
    fill(entry);
    tensors_.set_address(entry, tensor->address());
  }
}

void TestTensors::fill(const OperandEntry& entry) const {
  if (backend_ == nullptr) return;
  const TestTensor& tensor = operand(entry.operand);
  tensor.pattern.fill(*backend_, tensor.memory.data(), tensor.memory.size());
  if (!entry.is_written()) poison_margins(*backend_, tensor);
}

const TestTensor& TestTensors::operand(Operand operand) const {
  const auto& tensor = operands_[static_cast<std::size_t>(operand)];
  if (!tensor) throw Error(fmt::format("{} has no {}", to_string(problem_), to_string(operand)));
  return *tensor;
}

const TestTensor& TestTensors::output() const { return operand(output_of(problem_.pass())); }

void TestTensors::refill(std::string_view filling, const PatternFor& pattern_for) {
  filling_ = filling;
  for (const OperandEntry& entry : problem_.operands()) {
    auto& tensor = operands_[static_cast<std::size_t>(entry.operand)];
    if (!tensor || is_overwritten(problem_, entry)) continue;
    tensor->pattern = pattern_for(entry, tensor->pattern.period());
    fill(entry);
  }
}

void TestTensors::redraw(std::uint64_t seed) {
  seed_ = seed;
  refill("random", [&](const OperandEntry& entry, std::int64_t elements) {
    return Pattern::random(entry.desc.dtype, entry.operand, elements, seed);
  });
}

void TestTensors::run_afresh(const Executable& plan, void* workspace) const {
  for (const OperandEntry& entry : problem_.operands()) {
    if (entry.is_written()) fill(entry);
  }
  poison(*backend_, static_cast<std::byte*>(workspace), plan.workspace_bytes());
  plan.run(tensors_, workspace, backend_->own_stream());
}

void TestTensors::spoil(Operand which, const Dims& index, double value) {
  const TestTensor& tensor = operand(which);
  const std::size_t size = size_of(tensor.desc.dtype);
  Pattern::constant(tensor.desc.dtype, 1, value)
      .fill(*backend_, tensor.memory.data() + tensor.offset_of(index) * size, size);
}

}  // namespace faltung
