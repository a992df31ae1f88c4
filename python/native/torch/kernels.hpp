// Our kernels for aten::convolution and aten::convolution_backward. Python describes each kind of
// call once, and calls like it then stay in C++.
#pragma once

#include <unordered_map>

#include "eager_call.hpp"
#include "scope.hpp"

namespace faltung::python {

class Kernels {
 public:
  /// Both functions take an operator's arguments, and return an EagerCall.
  Kernels(const PyTorch& torch, Scope& scope, nb::callable describe_forward,
          nb::callable describe_backward)
      : torch_(torch),
        scope_(scope),
        describe_forward_(std::move(describe_forward)),
        describe_backward_(std::move(describe_backward)) {}

  /// `original` is PyTorch's kernel.
  nb::object forward(nb::handle original, const nb::args& arguments);
  nb::object backward(nb::handle original, const nb::args& arguments);

  /// Has every call described again.
  void forget() { std::exchange(calls_, {}).clear(); }

 private:
  /// The first three arguments. One that is None has no axes.
  using Inputs = std::array<DLTensor, most_tensors>;

  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  /// Nothing for a call that only PyTorch can run.
  std::optional<Inputs> read(const nb::tuple& arguments) const;
  EagerCall::Mask run(nb::handle describe, const nb::tuple& arguments, const Inputs& inputs,
                      EagerCall::Results& results);

  const PyTorch& torch_;
  Scope& scope_;
  nb::callable describe_forward_;
  nb::callable describe_backward_;
  /// The GIL guards it.
  std::unordered_map<std::string, nb::object, Hash, std::equal_to<>> calls_;
};

}  // namespace faltung::python
