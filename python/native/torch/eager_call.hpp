// One pass, described once. Each run then takes only addresses and a stream from PyTorch.
#pragma once

#include <array>

#include "pytorch.hpp"

namespace faltung::python {

using ShapeAndStrides = std::pair<Integers, Integers>;

class EagerCall {
 public:
  /// `tensors` are the two inputs, in the order of the engine's call for the pass, and the result.
  /// Every run calls `engine_for` with a pair: the device's name and the problem's text.
  EagerCall(const PyTorch& torch, int pass, std::string_view dtype, const nb::str& device,
            const std::array<ShapeAndStrides, 3>& tensors,
            const std::optional<ShapeAndStrides>& bias, const Options& options,
            nb::callable engine_for);

  /// In text form.
  std::string problem() const { return to_string(problem_); }

  /// The inputs must be laid out as they were described. Returns a new tensor.
  nb::object run(const Inputs& inputs) const;

  /// For backward-filter: the gradients of the filter and the bias, which one kernel may give.
  std::pair<nb::object, nb::object> run_with_bias_gradient(const Inputs& inputs) const;

 private:
  struct Addresses {
    void* first;
    void* second;
    void* bias;
    void* out;
  };

  void launch(Engine& engine, const Addresses& addresses, Stream stream) const;

  const PyTorch& torch_;
  Device device_;
  Problem problem_;
  nb::tuple shape_;
  nb::tuple strides_;
  nb::tuple device_and_text_;
  nb::callable engine_for_;
  /// Of the bias gradient.
  nb::tuple device_and_bias_text_;
  nb::tuple bias_shape_;
  nb::tuple bias_strides_ = nb::make_tuple(1);
};

}  // namespace faltung::python
