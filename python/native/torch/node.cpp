#include "node.hpp"

namespace faltung::python {

Node::Node(const PyTorch& torch, EagerCallCache& passes, nb::callable gradients)
    : torch_(torch), passes_(passes), gradients_(std::move(gradients)) {}

nb::object Node::forward(nb::handle context, nb::handle first, nb::handle second, nb::handle bias,
                         const nb::tuple& description) const {
  context.attr(origin_) = description[1];
  const nb::tuple needs(context.attr(needs_));
  const nb::handle none = Py_None;
  context.attr(to_save_) =
      nb::make_tuple(needs[1].is(Py_True) ? first : none, needs[0].is(Py_True) ? second : none);
  return EagerCallCache::run(description, {first, second, bias});
}

nb::tuple Node::backward(nb::handle context, nb::handle grad) const {
  // Read once: under checkpointing a second reading is an error.
  const nb::tuple saved(context.attr(saved_));
  const std::array<nb::handle, 3> tensors{saved[0], saved[1], grad};
  const auto in_python = [&] {
    const nb::list three(gradients_(context, tensors[0], tensors[1], grad));
    return nb::make_tuple(three[0], three[1], three[2], nb::none());
  };
  if (!torch_.is_plain_backward(tensors)) return in_python();

  const nb::tuple needs(context.attr(needs_));
  const nb::tuple origin(context.attr(origin_));
  std::array<nb::object, 3> results{nb::none(), nb::none(), nb::none()};
  for (std::size_t place = 0; place < 2; ++place) {
    if (!needs[place].is(Py_True)) continue;
    const nb::tuple route(origin[place]);
    const auto tensor = [&](int at) { return tensors.at(nb::cast<std::size_t>(route[at])); };
    const Inputs inputs{tensor(0), tensor(1), nb::handle(Py_None)};
    // In a transposed convolution the gradient stands in the place of x, which no kernel sums.
    if (place == 1 && needs[2].is(Py_True) && nb::cast<std::size_t>(route[1]) == 2) {
      std::tie(results[1], results[2]) = passes_.compute_with_bias_gradient(inputs, route[2]);
    } else {
      results.at(place) = passes_.compute(inputs, route[2]);
    }
    if (results.at(place).is_none()) return in_python();
  }
  if (needs[2].is(Py_True) && results[2].is_none()) results[2] = torch_.sum(grad, origin[2]);
  return nb::make_tuple(results[0], results[1], results[2], nb::none());
}

}  // namespace faltung::python
