#include "chain_call.hpp"

#include <bit>

namespace faltung::python {

ChainCall::ChainCall(const Exchange& exchange, nb::object adopt, const Chain& chain, Device device,
                     const nb::list& inputs, std::vector<TensorDesc> results)
    : exchange_(exchange),
      adopt_(std::move(adopt)),
      chain_(std::make_shared<const Chain>(chain)),
      device_(device),
      results_(std::move(results)) {
  const libtorch::Tensor example(TensorDesc::packed(results_.at(0).dtype, 0), device);
  const libtorch::TensorInfo info = example.info();
  kind_ = {{}, {}, info.dtype, info.device_type, info.device_index};
  std::vector<std::uintptr_t> unused;
  key_ = key_of(inputs, unused);
}

std::vector<std::int64_t> ChainCall::key_of(const nb::list& inputs,
                                            std::vector<std::uintptr_t>& addresses) const {
  std::vector<std::int64_t> key;
  key.reserve(key_.size());
  key.push_back(libtorch::switches_for(kind_));
  for (const nb::handle input : inputs) {
    const DLTensor one = exchange_.describe(input);
    addresses.push_back(std::bit_cast<std::uintptr_t>(one.data) + one.byte_offset);
    key.insert(key.end(),
               {one.ndim, one.dtype.code, one.dtype.bits, one.device.device_type,
                one.device.device_id, std::int64_t(addresses.back() % TensorDesc::full_alignment)});
    key.insert(key.end(), one.shape, one.shape + one.ndim);
    key.insert(key.end(), one.strides, one.strides + one.ndim);
  }
  return key;
}

nb::object ChainCall::run(const nb::list& inputs) {
  std::vector<std::uintptr_t> addresses;
  addresses.reserve(inputs.size() + results_.size());
  if (key_of(inputs, addresses) != key_) return nb::none();
  std::shared_ptr<const Chain> chain = chain_;
  std::vector<libtorch::Tensor> results;
  without_gil([&] {
    for (const auto& [step, pick] : chain->new_picks({}))
      chain = std::make_shared<const Chain>(chain->with_pick(step, pick, 0));
    for (const TensorDesc& desc : results_) {
      void* const address = results.emplace_back(desc, device_).address();
      prepare_to_fill({address, desc, device_});
      addresses.push_back(std::bit_cast<std::uintptr_t>(address));
    }
    libtorch::Tensor workspace;
    if (const auto bytes = std::int64_t(chain->workspace_bytes()); bytes > 0)
      workspace = {TensorDesc::packed(DType::f32, (bytes + 3) / 4), device_};
    chain->run(addresses, workspace ? std::bit_cast<std::uintptr_t>(workspace.address()) : 0);
  });
  chain_ = std::move(chain);
  nb::list handles;
  for (libtorch::Tensor& result : results) handles.append(nb::capsule(result.release()));
  return adopt_(handles);
}

void ChainCall::note_picks() const {
  const std::shared_ptr<const Chain> chain = chain_;
  without_gil([&] { chain->note_picks(); });
}

}  // namespace faltung::python
