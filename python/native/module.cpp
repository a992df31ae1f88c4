#include "bindings.hpp"

namespace faltung::python {
namespace {

// Messages may quote a file's bytes, which need not be UTF-8.
void raise_as(PyObject* type, const char* message) {
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(message, std::ssize(std::string_view(message)), "replace"));
  PyErr_SetObject(type, text.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InvalidArgument& error) {
    raise_as(PyExc_ValueError, error.what());
  } catch (const Error& error) {
    raise_as(PyExc_RuntimeError, error.what());
  } catch (const Interrupted&) {
    // A signal handler's own exception is normally waiting.
    if (PyErr_Occurred() == nullptr) PyErr_SetNone(PyExc_KeyboardInterrupt);
  }
}

}  // namespace
}  // namespace faltung::python

NB_MODULE(_native, module) {
  using namespace faltung::python;
  // An engine that lives to the interpreter's end is no leak to tell the user of.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("version") = FALTUNG_VERSION;
  bind_arrays(module);
  nb::class_<faltung::Engine> engine = bind_engine(module);
  bind_calls(module, engine);
  bind_known_calls(module);
  bind_filter_plans(module);
  bind_torch(module);
  bind_layers(module);
  bind_store(module);
}
