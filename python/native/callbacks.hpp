// The engine's calls into Python. They come on any thread, without the GIL.
#pragma once

#include "bindings.hpp"

namespace faltung::python {

/// No Python exception enters the engine: Ctrl-C is raised again later, and a fault is reported.
template <class Call>
void call_python(const char* what, const Call& call) {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire acquire;
  // An interrupted choice frees its memory while the signal's exception is waiting.
  const nb::error_scope waiting;
  try {
    call();
  } catch (nb::python_error& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) {
      PyErr_SetInterrupt();
    } else {
      error.discard_as_unraisable(what);
    }
  }
}

/// Lets Ctrl-C interrupt tuning. `log` may be None.
void set_callbacks(Settings& settings, nb::handle log);

}  // namespace faltung::python
