// The eager path. Python describes each kind of call once, and calls like it then stay in C++.
#pragma once

#include <unordered_map>

#include "eager_call.hpp"

namespace faltung::python {

class EagerCallCache {
 public:
  /// `describe(first, second, bias, arguments, allow_tf32, deterministic)` returns a tuple that
  /// starts with a EagerCall, or None. `record(first, second, bias, that_tuple)` runs it under
  /// autograd.
  EagerCallCache(const PyTorch& torch, nb::callable describe, nb::callable record)
      : torch_(torch), describe_(std::move(describe)), record_(std::move(record)) {}

  /// None if the call is not plain, or `describe` declines it.
  nb::object call(const Inputs& inputs, nb::handle arguments);

  /// For a call that modes and autograd are done with. None if a tensor has no memory to read.
  nb::object compute(const Inputs& inputs, nb::handle arguments);

  /// The same for backward-filter, with the bias gradient second.
  std::pair<nb::object, nb::object> compute_with_bias_gradient(const Inputs& inputs,
                                                               nb::handle arguments);

  /// None for a description of None.
  static nb::object run(nb::handle description, const Inputs& inputs);

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  /// Describing a call also compiles its gradients, so calls that differ in those are not alike.
  nb::object description_of(const Inputs& inputs, nb::handle arguments, unsigned gradients = 0);

  const PyTorch& torch_;
  nb::callable describe_;
  nb::callable record_;
  /// The GIL guards it.
  std::unordered_map<std::string, nb::object, Hash, std::equal_to<>> descriptions_;
};

}  // namespace faltung::python
