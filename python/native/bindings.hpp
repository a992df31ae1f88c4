// The private module faltung._native. The Python files beside it give it its public shape.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <initializer_list>

#include "faltung/faltung.hpp"

namespace faltung::python {

namespace nb = nanobind;
using namespace nb::literals;

using Integers = std::vector<std::int64_t>;

/// Every engine function needs this. It may wait for a thread that is tuning, and that thread takes
/// the GIL to log and to look for Ctrl-C.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class Call>
auto without_gil(const Call& call) {
  const nb::gil_scoped_release release;
  return call();
}

/// A framework's memory, held for as long as this exists.
struct Array {
  nb::ndarray<nb::ro> owner;
  Tensor tensor;
};

/// The names are in the order of the enumeration.
template <class Enum, class Names = std::initializer_list<std::string_view>>
Enum enum_named(std::string_view what, std::string_view name, const Names& names) {
  const auto* found = std::find(std::begin(names), std::end(names), name);
  if (found != std::end(names)) return static_cast<Enum>(found - std::begin(names));
  std::string message = std::string(what) + " is '" + std::string(name) + "', expected one of";
  for (const std::string_view known : names) (message += ' ') += known;
  throw InvalidArgument(message);
}

inline Stream stream_at(std::uintptr_t handle) { return {std::bit_cast<void*>(handle)}; }

inline Integers integers_from(const Dims& dims) { return {dims.begin(), dims.end()}; }

/// For a result without gaps that has just been allocated, and is about to be written whole.
void prepare_to_fill(const Tensor& result);

Dims dims_from(std::string_view what, const Integers& values);

void bind_arrays(nb::module_& module);
nb::class_<Engine> bind_engine(nb::module_& module);
void bind_calls(nb::module_& module, nb::class_<Engine>& engine);
void bind_known_calls(nb::module_& module);
void bind_filter_plans(nb::module_& module);
void bind_torch(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_store(nb::module_& module);

}  // namespace faltung::python
