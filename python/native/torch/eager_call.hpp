// One kind of call of an operator, which Python has described once. Each call then takes only
// addresses and a stream from PyTorch.
#pragma once

#include <array>
#include <bitset>

#include "pytorch.hpp"
#include "tally.hpp"

namespace faltung::python {

/// An operator has at most this many tensors as inputs, and as results.
inline constexpr std::size_t most_tensors = 3;

struct EagerPass {
  Engine engine;
  Problem problem;
  /// For each row of the problem's table, its tensor's place among the inputs or the results.
  std::vector<std::size_t> places;
  std::shared_ptr<Tally> tally;
};

struct EagerCall {
  using Addresses = std::array<void*, most_tensors>;
  using Results = std::array<nb::object, most_tensors>;
  using Mask = std::bitset<most_tensors>;

  /// Fills in results. Returns those that it leaves to PyTorch, which are all if it declines.
  Mask run(const PyTorch& torch, const Addresses& inputs, Results& results);

  Device device;
  nb::object dtype;
  std::vector<EagerPass> passes;
  /// For each result, its shape and strides, or None.
  nb::tuple layouts;
  /// The engine's errors are raised, and do not send the call to PyTorch.
  bool is_strict = false;
  /// Set if the engine does not take the call.
  std::shared_ptr<Tally> declined;

 private:
  void run_pass(const PyTorch& torch, const EagerPass& pass, const Addresses& inputs,
                Results& results, Mask& left) const;
};

}  // namespace faltung::python
