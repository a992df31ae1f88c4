// Arrays in and out through DLPack.
#include <fmt/core.h>
#include <nanobind/stl/array.h>
#include <sys/mman.h>

#include <array>
#include <memory>

#include "bindings.hpp"

namespace faltung::python {
namespace {

using TypeCode = nb::dlpack::dtype_code;

// In the order of DType.
constexpr std::array<nb::dlpack::dtype, 4> dlpack_types{{{std::uint8_t(TypeCode::Float), 64, 1},
                                                         {std::uint8_t(TypeCode::Float), 32, 1},
                                                         {std::uint8_t(TypeCode::Float), 16, 1},
                                                         {std::uint8_t(TypeCode::Bfloat), 16, 1}}};

Device device_of(std::string_view name, const nb::ndarray<nb::ro>& array) {
  const int type = array.device_type();
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Device::cpu();
  if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value) {
    return Device::cuda(array.device_id());
  }
  throw InvalidArgument(
      fmt::format("{} is on DLPack device type {}, expected a CPU or a CUDA device", name, type));
}

// None if it is not an array of one of our types, or is to be written and cannot be.
std::optional<Array> import_array(std::string_view name, nb::handle source, bool is_output) {
  nb::ndarray<nb::ro> array;
  if (nb::ndarray<> writable; is_output) {
    if (!nb::try_cast(source, writable, false)) return std::nullopt;
    array = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(source, array, false)) {
    return std::nullopt;
  }
  const auto* type = std::ranges::find(dlpack_types, array.dtype());
  if (type == dlpack_types.end()) return std::nullopt;
  const auto dims = [&](const std::int64_t* first) {
    return dims_from(name, Integers(first, first + array.ndim()));
  };
  const TensorDesc desc{static_cast<DType>(type - dlpack_types.begin()), dims(array.shape_ptr()),
                        dims(array.stride_ptr())};
  return Array{array, {const_cast<void*>(array.data()), desc, device_of(name, array)}};
}

Array permuted(const Array& array, const std::vector<int>& axes) {
  Array result = array;
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    result.tensor.desc.shape[axis] = array.tensor.desc.shape[axes[axis]];
    result.tensor.desc.strides[axis] = array.tensor.desc.strides[axes[axis]];
  }
  return result;
}

// For frameworks that cannot make an array for others to write.
nb::ndarray<nb::array_api> allocate_like(Engine& engine, const Array& like, const Integers& shape) {
  const TensorDesc& desc = like.tensor.desc;
  const Device device = like.tensor.device;
  std::size_t bytes = 0;
  const std::int64_t count =
      TensorDesc::packed(desc.dtype, dims_from("shape", shape)).element_count();
  if (__builtin_mul_overflow(std::max<std::int64_t>(count, 1), size_of(desc.dtype), &bytes)) {
    throw InvalidArgument(fmt::format("the result has {} elements, expected fewer", count));
  }
  auto buffer =
      std::make_unique<Buffer>(without_gil([&] { return engine.allocate(bytes, device); }));
  void* memory = buffer->data();
  const nb::capsule owner(buffer.release(),
                          [](void* owned) noexcept { delete static_cast<Buffer*>(owned); });
  const std::vector<std::size_t> sizes(shape.begin(), shape.end());
  const int type = device == Device::cpu() ? nb::device::cpu::value : nb::device::cuda::value;
  return {memory,  sizes.size(),       sizes.data(), owner,
          nullptr, like.owner.dtype(), type,         device.index};
}

// For a tensor that cannot export itself. Whoever has it keeps the memory alive.
nb::ndarray<nb::array_api> view_at(std::uintptr_t address, const std::vector<std::size_t>& shape,
                                   const Integers& strides, const std::array<int, 3>& dtype,
                                   std::pair<int, int> device) {
  if (strides.size() != shape.size())
    throw InvalidArgument("got strides of another length than the shape");
  const nb::dlpack::dtype type{std::uint8_t(dtype[0]), std::uint8_t(dtype[1]),
                               std::uint16_t(dtype[2])};
  return {std::bit_cast<void*>(address),
          shape.size(),
          shape.data(),
          nb::none(),
          strides.data(),
          type,
          device.first,
          device.second};
}

}  // namespace

void prepare_to_fill(const Tensor& result) {
  // From this size on, malloc maps new pages for each array. Faulting them in one by one can take
  // longer than the convolution.
  constexpr std::size_t least_bytes = std::size_t{32} << 20U;
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  if (result.device != Device::cpu()) return;
  void* start = result.data;
  std::size_t bytes =
      static_cast<std::size_t>(result.desc.element_count()) * size_of(result.desc.dtype);
  if (bytes < least_bytes || std::align(huge_page, huge_page, start, bytes) == nullptr) return;
  // It is only advice, which a kernel without huge pages refuses.
  madvise(start, bytes / huge_page * huge_page, MADV_HUGEPAGE);
}

Dims dims_from(std::string_view what, const Integers& values) {
  if (std::ssize(values) > Dims::capacity) {
    throw InvalidArgument(
        fmt::format("{} has {} axes, expected at most {}", what, values.size(), Dims::capacity));
  }
  Dims dims;
  for (const std::int64_t value : values) dims.push_back(value);
  return dims;
}

void bind_arrays(nb::module_& module) {
  nb::class_<Array>(module, "Array")
      .def_prop_ro("shape", [](const Array& self) { return integers_from(self.tensor.desc.shape); })
      .def_prop_ro("strides",
                   [](const Array& self) { return integers_from(self.tensor.desc.strides); })
      .def("permuted", permuted);
  module.def("import_array", import_array);
  module.def("allocate_like", allocate_like);
  module.def("view_at", view_at);
  module.def("prepare_to_fill", [](const Array& result) { prepare_to_fill(result.tensor); });
}

}  // namespace faltung::python
