#include "eager_call_cache.hpp"

#include "call_key.hpp"

namespace faltung::python {
namespace {

constexpr std::size_t most_descriptions = 4096;

const EagerCall& call_in(nb::handle description) {
  return nb::cast<const EagerCall&>(nb::borrow<nb::tuple>(description)[0]);
}

}  // namespace

nb::object EagerCallCache::call(const Inputs& inputs, nb::handle arguments) {
  if (!torch_.is_plain(inputs)) return nb::none();
  const unsigned gradients = torch_.needed_gradients(inputs);
  const nb::object description = description_of(inputs, arguments, gradients);
  if (description.is_none() || gradients == 0) return run(description, inputs);
  return record_(inputs.first, inputs.second, inputs.bias, description);
}

nb::object EagerCallCache::compute(const Inputs& inputs, nb::handle arguments) {
  return run(description_of(inputs, arguments), inputs);
}

std::pair<nb::object, nb::object> EagerCallCache::compute_with_bias_gradient(const Inputs& inputs,
                                                                             nb::handle arguments) {
  const nb::object description = description_of(inputs, arguments);
  if (description.is_none()) return {nb::none(), nb::none()};
  return call_in(description).run_with_bias_gradient(inputs);
}

nb::object EagerCallCache::run(nb::handle description, const Inputs& inputs) {
  if (description.is_none()) return nb::none();
  return call_in(description).run(inputs);
}

nb::object EagerCallCache::description_of(const Inputs& inputs, nb::handle arguments,
                                          unsigned gradients) {
  const Exchange& exchange = torch_.exchange();
  const std::optional<DLTensor> first = exchange.read(inputs.first);
  if (!first) return nb::none();
  CallKey key;
  key.add_tensor(*first);
  for (const nb::handle other : {inputs.second, inputs.bias}) {
    if (other.is_none()) continue;
    const std::optional<DLTensor> tensor = exchange.read(other);
    if (!tensor) return nb::none();
    key.add_tensor(*tensor);
  }
  const MathPolicy math = torch_.math_for(*first);
  key.add_math(math);
  key.add_flags(gradients);
  const bool has_key = key.add_value(arguments);
  if (has_key) {
    const auto known = descriptions_.find(key.bytes());
    if (known != descriptions_.end()) return known->second;
  }

  nb::object description = describe_(inputs.first, inputs.second, inputs.bias, arguments,
                                     math.allow_tf32, math.deterministic);
  if (has_key && !description.is_none()) {
    if (descriptions_.size() >= most_descriptions) descriptions_.clear();
    descriptions_.emplace(key.bytes(), description);
  }
  return description;
}

}  // namespace faltung::python
