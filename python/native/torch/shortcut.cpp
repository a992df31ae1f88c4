// The eager path. Python describes each kind of call once, and calls like it then stay in C++.
#include <nanobind/stl/array.h>

#include <unordered_map>

#include "call_key.hpp"
#include "prepared.hpp"

namespace faltung::python {
namespace {

class Shortcut {
 public:
  // `describe(first, second, bias, arguments, allow_tf32, deterministic)` returns a tuple that
  // starts with a Prepared, or None. `record(first, second, bias, that_tuple)` runs it under
  // autograd.
  Shortcut(const PyTorch& torch, nb::callable describe, nb::callable record)
      : torch_(torch), describe_(std::move(describe)), record_(std::move(record)) {}

  // None if the call is not plain, or `describe` declines it.
  nb::object call(nb::handle first, nb::handle second, nb::handle bias, nb::handle arguments) {
    const Inputs inputs{first, second, bias};
    if (!torch_.is_plain(inputs)) return nb::none();
    const nb::object description = description_of(inputs, arguments);
    if (description.is_none() || !torch_.needs_gradient(inputs)) return run(description, inputs);
    return record_(first, second, bias, description);
  }

  // For an operator's kernel, which comes after the modes and autograd.
  nb::object compute(nb::handle first, nb::handle second, nb::handle bias, nb::handle arguments) {
    const Inputs inputs{first, second, bias};
    return run(description_of(inputs, arguments), inputs);
  }

 private:
  static constexpr std::size_t most_descriptions = 4096;

  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  static nb::object run(const nb::object& description, const Inputs& inputs) {
    if (description.is_none()) return nb::none();
    return nb::cast<const Prepared&>(nb::borrow<nb::tuple>(description)[0]).run(inputs);
  }

  // None if a tensor has no memory to read.
  nb::object description_of(const Inputs& inputs, nb::handle arguments) {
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

  const PyTorch& torch_;
  nb::callable describe_;
  nb::callable record_;
  // The GIL guards it.
  std::unordered_map<std::string, nb::object, Hash, std::equal_to<>> descriptions_;
};

}  // namespace

void bind_torch(nb::module_& module) {
  nb::class_<PyTorch>(module, "PyTorch").def(nb::init<>());
  nb::class_<Prepared>(module, "Prepared")
      .def(nb::init<const PyTorch&, int, std::string_view, const nb::str&,
                    const std::array<ShapeAndStrides, 3>&, const std::optional<ShapeAndStrides>&,
                    const Options&, nb::callable>(),
           "torch"_a, "which"_a, "dtype"_a, "device"_a, "tensors"_a, "bias"_a.none(), "options"_a,
           "engine_for"_a, nb::keep_alive<1, 2>())
      .def(
          "run",
          [](const Prepared& self, nb::handle first, nb::handle second, nb::handle bias) {
            return self.run({first, second, bias});
          },
          "first"_a, "second"_a, "bias"_a.none());
  nb::class_<Shortcut>(module, "Shortcut")
      .def(nb::init<const PyTorch&, nb::callable, nb::callable>(), nb::keep_alive<1, 2>())
      .def("call", &Shortcut::call, "first"_a.none(), "second"_a.none(), "bias"_a.none(),
           "arguments"_a)
      .def("compute", &Shortcut::compute, "first"_a, "second"_a, "bias"_a.none(), "arguments"_a);
}

}  // namespace faltung::python
