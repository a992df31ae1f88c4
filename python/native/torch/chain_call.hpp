// A chain as one call from tensors to new tensors. A training step makes hundreds of them, and
// Python would take longer over each than the GPU does.
#pragma once

#include "chain.hpp"
#include "libtorch.hpp"

namespace faltung::python {

class ChainCall {
 public:
  /// The chain's addresses are those of tensors like the `inputs`, and then those of the results.
  /// `adopt` turns handles into tensors.
  ChainCall(const Exchange& exchange, nb::object adopt, const Chain& chain, Device device,
            const nb::list& inputs, std::vector<TensorDesc> results);

  /// None unless the inputs and PyTorch's settings are as they were.
  nb::object run(const nb::list& inputs);
  void note_picks() const;

 private:
  /// With all that a plan depends on, as numbers. It also gives their addresses.
  std::vector<std::int64_t> key_of(const nb::list& inputs,
                                   std::vector<std::uintptr_t>& addresses) const;

  Exchange exchange_;
  nb::object adopt_;
  /// Only a thread with the GIL reads or replaces the pointer.
  std::shared_ptr<const Chain> chain_;
  Device device_;
  std::vector<TensorDesc> results_;
  /// Of the first input, without its shape.
  libtorch::TensorInfo kind_;
  std::vector<std::int64_t> key_;
};

}  // namespace faltung::python
