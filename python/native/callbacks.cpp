#include "callbacks.hpp"

#include <memory>

namespace faltung::python {
namespace {

// The engine may drop its last copy on any thread, or after the interpreter has gone.
std::shared_ptr<PyObject> share(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* owned) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire acquire;
            Py_DECREF(owned);
          }};
}

// The handler's exception stays set until the engine's Interrupted arrives in Python.
bool has_signal_raised() {
  const nb::gil_scoped_acquire acquire;
  return PyErr_CheckSignals() != 0;
}

}  // namespace

void set_callbacks(Settings& settings, nb::handle log) {
  settings.interrupt = has_signal_raised;
  if (log.is_none()) return;
  settings.log = [sink = share(log)](std::string_view line) {
    call_python("Faltung's log",
                [&] { nb::handle(sink.get())(nb::bytes(line.data(), line.size())); });
  };
}

}  // namespace faltung::python
