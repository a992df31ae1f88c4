// A chain as one call from tensors to new tensors. Each value has memory of its own for as long as
// it lives, since training keeps some of them for the backward pass.
#pragma once

#include "chain.hpp"
#include "libtorch.hpp"

namespace faltung::python {

struct ChainValue {
  TensorDesc desc;
  /// The step that writes it, and the last that reads it. For a result that is past the end.
  std::size_t first_step;
  std::size_t last_step;
};

class ChainCall {
 public:
  /// The chain's addresses are those of tensors like the `inputs`, and then those of the values.
  /// `adopt` turns handles into tensors.
  ChainCall(const Exchange& exchange, nb::object adopt, const Chain& chain, Device device,
            const nb::list& inputs, std::vector<ChainValue> values);

  /// None unless the inputs and PyTorch's settings are as they were.
  nb::object run(const nb::list& inputs);
  void note_picks() const;

 private:
  std::vector<libtorch::Tensor> run_steps(const Chain& chain,
                                          std::vector<std::uintptr_t> addresses) const;
  /// With all that a plan depends on, as numbers. It also gives their addresses.
  std::vector<std::int64_t> key_of(const nb::list& inputs,
                                   std::vector<std::uintptr_t>& addresses) const;

  Exchange exchange_;
  nb::object adopt_;
  /// Only a thread with the GIL reads or replaces the pointer.
  std::shared_ptr<const Chain> chain_;
  Device device_;
  std::vector<ChainValue> values_;
  /// For each step, the values that it is the first to need, and those that it is the last to.
  std::vector<std::array<std::vector<std::size_t>, 2>> lifetimes_;
  /// An f32 tensor on the device, without its shape.
  libtorch::TensorInfo kind_;
  std::vector<std::int64_t> key_;
};

}  // namespace faltung::python
