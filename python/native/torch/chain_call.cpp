#include "chain_call.hpp"

#include <bit>
#include <functional>

namespace faltung::python {

ChainCall::ChainCall(const Exchange& exchange, nb::object adopt, const Chain& chain, Device device,
                     const nb::list& inputs, std::vector<ChainValue> values)
    : exchange_(exchange),
      adopt_(std::move(adopt)),
      chain_(std::make_shared<const Chain>(chain)),
      device_(device),
      values_(std::move(values)),
      lifetimes_(chain.size() + 1) {
  for (std::size_t at = 0; at < values_.size(); ++at) {
    lifetimes_.at(values_[at].first_step)[0].push_back(at);
    lifetimes_.at(values_[at].last_step)[1].push_back(at);
  }
  const libtorch::Tensor example(TensorDesc::packed(DType::f32, 0), device);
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

std::vector<libtorch::Tensor> ChainCall::run_steps(const Chain& chain,
                                                   std::vector<std::uintptr_t> addresses) const {
  const Stream stream = exchange_.current_stream(device_);
  const std::size_t inputs = addresses.size();
  addresses.resize(inputs + values_.size());
  const auto words = std::int64_t(chain.workspace_bytes() + 3) / 4;
  const libtorch::Tensor workspace(TensorDesc::packed(DType::f32, words), device_);
  std::vector<libtorch::Tensor> tensors(values_.size());
  for (std::size_t step = 0; step < chain.size(); ++step) {
    for (const std::size_t at : lifetimes_[step][0]) {
      tensors[at] = {values_[at].desc, device_};
      prepare_to_fill({tensors[at].address(), values_[at].desc, device_});
      addresses[inputs + at] = std::bit_cast<std::uintptr_t>(tensors[at].address());
    }
    chain.run_step(step, addresses, std::bit_cast<std::uintptr_t>(workspace.address()), stream);
    for (const std::size_t at : lifetimes_[step][1]) tensors[at] = {};
  }
  std::erase_if(tensors, std::logical_not());
  return tensors;
}

nb::object ChainCall::run(const nb::list& inputs) {
  std::vector<std::uintptr_t> addresses;
  addresses.reserve(inputs.size() + values_.size());
  if (key_of(inputs, addresses) != key_) return nb::none();
  std::shared_ptr<const Chain> chain = chain_;
  std::vector<libtorch::Tensor> results;
  without_gil([&] {
    for (const auto& [step, pick] : chain->new_picks({}))
      chain = std::make_shared<const Chain>(chain->with_pick(step, pick, 0));
    results = run_steps(*chain, std::move(addresses));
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
