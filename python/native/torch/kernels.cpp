#include "kernels.hpp"

namespace faltung::python {
namespace {

constexpr std::size_t most_calls = 4096;

// Weights that are mapped from a file can start at any byte.
bool is_misaligned(const DLTensor& tensor) {
  const std::size_t bytes = tensor.dtype.bits / 8;
  return tensor.dtype.code != kDLComplex && bytes > 0 &&
         std::bit_cast<std::uintptr_t>(address_of(tensor)) % bytes != 0;
}

nb::object call_with(nb::handle function, const nb::tuple& arguments) {
  nb::object result = nb::steal(PyObject_Call(function.ptr(), arguments.ptr(), nullptr));
  if (!result) throw nb::python_error();
  return result;
}

nb::tuple replaced(const nb::tuple& arguments, std::size_t place, nb::handle value) {
  const nb::list changed{nb::handle(arguments)};
  changed[place] = value;
  return nb::tuple(changed);
}

}  // namespace

nb::object Kernels::forward(nb::handle original, const nb::args& arguments) {
  const PyTorch::Uncompiled uncompiled(torch_);
  const std::optional<Inputs> inputs = read(arguments);
  EagerCall::Results results;
  if (inputs && scope_.covers_forward((*inputs)[0], (*inputs)[1]) &&
      run(describe_forward_, arguments, *inputs, results).none()) {
    return results[0];
  }
  return call_with(original, arguments);
}

nb::object Kernels::backward(nb::handle original, const nb::args& arguments) {
  const PyTorch::Uncompiled uncompiled(torch_);
  const std::optional<Inputs> inputs = read(arguments);
  if (!inputs || !scope_.covers_backward((*inputs)[1], (*inputs)[2]))
    return call_with(original, arguments);
  EagerCall::Results results;
  const EagerCall::Mask left = run(describe_backward_, arguments, *inputs, results);
  if (left.all()) return call_with(original, arguments);
  if (left.any()) {
    const nb::tuple mask = nb::make_tuple(left.test(0), left.test(1), left.test(2));
    const nb::object rest = call_with(original, replaced(arguments, arguments.size() - 1, mask));
    for (std::size_t at = 0; at < most_tensors; ++at) {
      if (left.test(at)) results.at(at) = rest[at];
    }
  }
  for (nb::object& result : results) {
    if (!result) result = nb::none();
  }
  return nb::make_tuple(results[0], results[1], results[2]);
}

std::optional<Kernels::Inputs> Kernels::read(const nb::tuple& arguments) const {
  if (torch_.is_tracing()) return std::nullopt;
  Inputs inputs{};
  for (std::size_t at = 0; at < most_tensors; ++at) {
    if (arguments[at].is_none()) continue;
    const std::optional<DLTensor> tensor = torch_.exchange().read(arguments[at]);
    if (!tensor) return std::nullopt;
    inputs.at(at) = *tensor;
  }
  return inputs;
}

EagerCall::Mask Kernels::run(nb::handle describe, const nb::tuple& arguments, const Inputs& inputs,
                             EagerCall::Results& results) {
  if (const auto* odd = std::ranges::find_if(inputs, is_misaligned); odd != inputs.end()) {
    const std::size_t place = odd - inputs.begin();
    const nb::tuple aligned = replaced(arguments, place, arguments[place].attr("clone")());
    const std::optional<Inputs> again = read(aligned);
    return again ? run(describe, aligned, *again, results) : EagerCall::Mask().set();
  }
  CallKey key;
  for (const DLTensor& tensor : inputs) key.add_tensor(tensor);
  bool has_key = true;
  for (std::size_t at = most_tensors; at < arguments.size(); ++at)
    has_key = has_key && key.add_value(arguments[at]);
  if (!has_key) return EagerCall::Mask().set();
  torch_.add_switches(key, inputs[0]);

  const auto known = calls_.find(key.bytes());
  // It is held, since another thread may empty the cache while this one has let go of the GIL.
  nb::object call = known == calls_.end() ? nb::object() : known->second;
  if (!call) {
    call = call_with(describe, arguments);
    if (calls_.size() >= most_calls) forget();
    calls_.emplace(key.bytes(), call);
  }
  return nb::cast<EagerCall&>(call).run(
      torch_, {address_of(inputs[0]), address_of(inputs[1]), address_of(inputs[2])}, results);
}

}  // namespace faltung::python
