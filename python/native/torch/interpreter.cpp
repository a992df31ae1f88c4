#include "interpreter.hpp"

namespace faltung::python {

Interpreter::Interpreter(nb::handle functions)
    : adopt_tensors_(functions.attr("adopt_tensors")),
      profile_(functions.attr("profile")),
      set_compiler_(functions.attr("set_compiler")) {}

void Interpreter::call(const std::function<void()>& work) const {
  const nb::gil_scoped_acquire acquire;
  try {
    const nb::object compiler = set_compiler_(nb::none());
    const auto restore = [this](PyObject* earlier) {
      const nb::error_scope waiting;
      Py_XDECREF(PyObject_CallOneArg(set_compiler_.ptr(), earlier));
    };
    const std::unique_ptr<PyObject, decltype(restore)> at_end(compiler.ptr(), restore);
    work();
  } catch (nb::python_error& error) {
    if (error.matches(PyExc_Exception)) throw Error(error.what());
    error.restore();
    throw Interrupted("a call into Python was interrupted");
  }
}

void Interpreter::raise_later() {
  const nb::gil_scoped_acquire acquire;
  if (PyErr_Occurred() == nullptr) PyErr_SetNone(PyExc_KeyboardInterrupt);
  const auto raise = [](void* saved) {
    std::unique_ptr<nb::python_error>(static_cast<nb::python_error*>(saved))->restore();
    return -1;
  };
  auto saved = std::make_unique<nb::python_error>();
  if (Py_AddPendingCall(raise, saved.get()) == 0) std::ignore = saved.release();
}

nb::tuple Interpreter::to_python(const libtorch::Arguments& arguments) const {
  const auto listed = [](const libtorch::List& list) { return Integers(list.begin(), list.end()); };
  nb::list all;
  for (const libtorch::Tensor& tensor : arguments.tensors) {
    const std::vector handles{nb::capsule(tensor.alias().release())};
    all.append(nb::object(adopt_tensors_(handles)[0]));
  }
  if (arguments.mask)
    all.append(arguments.bias_sizes ? std::optional(listed(*arguments.bias_sizes)) : std::nullopt);
  all.extend(nb::make_tuple(listed(arguments.stride), listed(arguments.padding),
                            listed(arguments.dilation), arguments.transposed,
                            listed(arguments.output_padding), arguments.groups));
  if (const auto& mask = arguments.mask)
    all.append(nb::make_tuple((*mask)[0], (*mask)[1], (*mask)[2]));
  return nb::tuple(all);
}

void Interpreter::profile(const std::string& name, const std::function<void()>& work) const {
  std::exception_ptr failure;
  call([&] {
    const nb::object span = profile_(name);
    span.attr("__enter__")();
    try {
      without_gil(work);
    } catch (...) {
      failure = std::current_exception();
    }
    const nb::error_scope waiting;
    span.attr("__exit__")(nb::none(), nb::none(), nb::none());
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace faltung::python
