#include "call_key.hpp"

namespace faltung::python {
namespace {

// Each value starts with its kind and each series with its length, so that keys cannot run
// together.
enum class Kind : std::uint8_t { none, boolean, integer, text, sequence, tensor };

// A list may hold itself.
constexpr int most_depth = 3;

}  // namespace

void CallKey::add_tensor(const DLTensor& tensor) {
  put(Kind::tensor, std::bit_cast<std::uint32_t>(tensor.dtype), tensor.device.device_type,
      tensor.device.device_id, tensor.ndim,
      std::countr_zero(std::bit_cast<std::uintptr_t>(address_of(tensor)) |
                       TensorDesc::full_alignment));
  for (int axis = 0; axis < tensor.ndim; ++axis) put(tensor.shape[axis], tensor.strides[axis]);
}

bool CallKey::add_value(nb::handle value, int depth) {
  PyObject* const object = value.ptr();
  if (PyTuple_Check(object) || PyList_Check(object)) return add_sequence(value, depth);
  if (PyUnicode_Check(object)) return add_text(value);
  if (!value.is_none() && !PyBool_Check(object)) return add_integer(value);
  put(value.is_none() ? Kind::none : Kind::boolean, object == Py_True);
  return true;
}

bool CallKey::add_integer(nb::handle value) {
  const std::int64_t number = PyLong_AsLongLong(value.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    return false;
  }
  put(Kind::integer, number);
  return true;
}

bool CallKey::add_text(nb::handle value) {
  std::string_view text;
  if (!nb::try_cast(value, text)) return false;
  put(Kind::text, text.size());
  bytes_.append(text);
  return true;
}

bool CallKey::add_sequence(nb::handle value, int depth) {
  if (depth == most_depth) return false;
  put(Kind::sequence, PySequence_Fast_GET_SIZE(value.ptr()));
  for (Py_ssize_t place = 0; place < PySequence_Fast_GET_SIZE(value.ptr()); ++place) {
    const nb::object item = nb::borrow(PySequence_Fast_GET_ITEM(value.ptr(), place));
    if (!add_value(item, depth + 1)) return false;
  }
  return true;
}

}  // namespace faltung::python
