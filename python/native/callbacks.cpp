// The engine's calls into Python. They come on any thread, without the GIL.
#include <memory>

#include "bindings.hpp"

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

// No Python exception enters the engine: Ctrl-C is raised again later, and a fault is reported.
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

// The handler's exception stays set until the engine's Interrupted arrives in Python.
bool has_signal_raised() {
  const nb::gil_scoped_acquire acquire;
  return PyErr_CheckSignals() != 0;
}

Allocator allocator_from(const std::shared_ptr<PyObject>& source) {
  const auto allocate = [source](std::size_t bytes, Device device, Stream stream) {
    std::uintptr_t address = 0;
    call_python("Faltung's allocator", [&] {
      const auto gpu = device == Device::cpu() ? std::nullopt : std::optional(device.index);
      address = nb::cast<std::uintptr_t>(
          nb::handle(source.get())
              .attr("allocate")(bytes, gpu, std::bit_cast<std::uintptr_t>(stream.handle)));
    });
    return std::bit_cast<void*>(address);
  };
  const auto release = [source](void* memory, Device) {
    call_python("Faltung's allocator", [&] {
      nb::handle(source.get()).attr("release")(std::bit_cast<std::uintptr_t>(memory));
    });
  };
  return {allocate, release};
}

}  // namespace

void set_callbacks(Settings& settings, nb::handle log, nb::handle allocator) {
  settings.interrupt = has_signal_raised;
  if (!allocator.is_none()) settings.allocator = allocator_from(share(allocator));
  if (log.is_none()) return;
  settings.log = [sink = share(log)](std::string_view line) {
    call_python("Faltung's log",
                [&] { nb::handle(sink.get())(nb::bytes(line.data(), line.size())); });
  };
}

}  // namespace faltung::python
