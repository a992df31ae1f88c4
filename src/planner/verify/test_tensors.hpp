// Tensors of the planner's own for one problem, so that timing and checking never touch a caller's.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "algorithm/algorithm.hpp"
#include "planner/verify/pattern.hpp"
#include "problem/operands.hpp"
#include "runtime/memory.hpp"

namespace faltung {

/// One operand, with a margin on both sides: NaN for an input, more of the pattern for the output.
struct TestTensor {
  TensorDesc desc;
  Memory memory;
  /// Where the element with all indices zero lies, in elements from the start of `memory`.
  std::int64_t origin;
  Pattern pattern;

  /// In elements from the start of `memory`.
  std::int64_t offset_of(const Dims& index) const {
    std::int64_t offset = origin;
    for (int axis = 0; axis < index.size(); ++axis) offset += index[axis] * desc.strides[axis];
    return offset;
  }

  std::byte* address() const {
    return memory.data() + origin * static_cast<std::int64_t>(size_of(desc.dtype));
  }
};

struct References;

class TestTensors {
 public:
  using PatternFor = std::function<Pattern(const OperandEntry& entry, std::int64_t elements)>;

  /// Inputs are random, and aligned no better than the problem promises. Outputs are random too,
  /// or NaN when beta is 0. It has references of its own unless it is given some.
  TestTensors(Backend& backend, Heap& heap, const Problem& problem, std::uint64_t seed,
              std::shared_ptr<References> references = nullptr);
  /// The same values without memory, which serve only to compute references.
  TestTensors(const Problem& problem, std::uint64_t seed, std::shared_ptr<References> references);

  Backend& backend() const { return *backend_; }
  References& references() const { return *references_; }
  const Problem& problem() const { return problem_; }
  const Tensors& tensors() const { return tensors_; }
  /// Throws if the problem has no such operand.
  const TestTensor& operand(Operand operand) const;
  const TestTensor& output() const;

  /// Gives the tensors other values, in the same memory. That outdates a Checker of them. With
  /// the seed, `filling` tells the values apart from all others.
  void refill(std::string_view filling, const PatternFor& pattern_for);
  const std::string& filling() const { return filling_; }
  /// The same, with the random values of a seed.
  void redraw(std::uint64_t seed);
  std::uint64_t seed() const { return seed_; }
  /// Restores the outputs, poisons the workspace, and runs `plan` once.
  void run_afresh(const Executable& plan, void* workspace) const;
  /// Sets one element of an input, until the next redraw.
  void spoil(Operand which, const Dims& index, double value);

 private:
  void fill(const OperandEntry& entry) const;

  Backend* backend_ = nullptr;
  Problem problem_;
  std::uint64_t seed_;
  std::string filling_ = "random";
  std::shared_ptr<References> references_;
  std::array<std::optional<TestTensor>, operand_count> operands_;
  Tensors tensors_;
};

}  // namespace faltung
