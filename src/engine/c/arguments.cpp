#include "engine/c/arguments.hpp"

#include <algorithm>
#include <cstring>
#include <span>

#include "problem/layout.hpp"

namespace faltung::c {
namespace {

// The sizes in the first release. They stay as they are when a struct grows.
constexpr std::size_t first_settings_size = 64;
constexpr std::size_t first_selection_size = 80;
constexpr std::size_t first_statistics_size = 96;
constexpr std::size_t first_options_size = 176;
// Anything above is an uninitialised size, and not a later release's.
constexpr std::size_t most_struct_size = 4096;

void check_struct_size(std::string_view name, std::size_t size, std::size_t first_size) {
  if (size < first_size || size > most_struct_size) {
    reject("{} has size {}, expected the one that its INIT macro sets", name, size);
  }
}

// An older program's struct lacks fields, which keep their defaults. A newer one's has more, whose
// defaults must be zero so that this release can tell whether they were set.
template <class Struct>
Struct read_struct(std::string_view name, const Struct* given, Struct defaults,
                   std::size_t first_size) {
  if (given == nullptr) return defaults;
  check_struct_size(name, given->size, first_size);
  const std::span bytes(reinterpret_cast<const unsigned char*>(given), given->size);
  const std::size_t known = std::min(bytes.size(), sizeof(Struct));
  if (std::ranges::any_of(bytes.subspan(known), [](unsigned char byte) { return byte != 0; })) {
    reject("{} sets a field past byte {}, expected only those of this release", name, known);
  }
  std::memcpy(&defaults, bytes.data(), known);
  return defaults;
}

template <class Enum>
Enum enum_from(std::string_view name, std::int64_t value, Enum last) {
  if (value < 0 || value > static_cast<std::int64_t>(last)) {
    reject("{} is {}, expected a constant from 0 to {}", name, value, static_cast<int>(last));
  }
  return static_cast<Enum>(value);
}

Activation activation_from(std::string_view name, std::int64_t value) {
  return enum_from(name, value, static_cast<Activation>(std::size(activation_names) - 1));
}

DType dtype_from(std::string_view name, DLDataType type) {
  if (type.lanes == 1 && type.code == kDLFloat) {
    if (type.bits == 64) return DType::f64;
    if (type.bits == 32) return DType::f32;
    if (type.bits == 16) return DType::f16;
  }
  if (type.lanes == 1 && type.code == kDLBfloat && type.bits == 16) return DType::bf16;
  reject("{} has type code {} with {} bits and {} lanes, expected f64, f32, f16 or bf16", name,
         type.code, type.bits, type.lanes);
}

Device device_from(std::string_view name, const DLDevice& device) {
  // As an integer: a later DLPack has types that this header's enumeration cannot hold.
  std::int32_t type = 0;
  std::memcpy(&type, &device.device_type, sizeof(type));
  if (type == kDLCPU || type == kDLCUDAHost) return Device::cpu();
  if (type == kDLCUDA || type == kDLCUDAManaged) return Device::cuda(device.device_id);
  reject("{} is on device type {}, expected a CPU or a CUDA device", name, type);
}

DLDevice to_dlpack(Device device) {
  return {device.kind == Device::Kind::cuda ? kDLCUDA : kDLCPU, device.index};
}

Dims dims_from(const std::int64_t* values, int count) {
  Dims dims;
  for (int axis = 0; axis < count; ++axis) dims.push_back(values[axis]);
  return dims;
}

}  // namespace

Tensor tensor_from(std::string_view name, const DLTensor* tensor) {
  const DLTensor& given = required(name, tensor);
  if (given.ndim < 1 || given.ndim > Dims::capacity) {
    reject("{} has {} axes, expected 1 to {}", name, given.ndim, Dims::capacity);
  }
  if (given.shape == nullptr) reject("the shape of {} is null, expected a pointer", name);
  const DType dtype = dtype_from(name, given.dtype);
  const Dims shape = dims_from(given.shape, given.ndim);
  TensorDesc desc = given.strides == nullptr
                        ? TensorDesc::packed(dtype, shape)
                        : TensorDesc{dtype, shape, dims_from(given.strides, given.ndim)};
  void* data =
      given.data == nullptr ? nullptr : static_cast<std::byte*>(given.data) + given.byte_offset;
  desc.alignment = alignment_of(data);
  return {data, desc, device_from(name, given.device)};
}

std::optional<Tensor> optional_tensor_from(std::string_view name, const DLTensor* tensor) {
  return tensor == nullptr ? std::nullopt : std::optional(tensor_from(name, tensor));
}

Pass pass_from(std::int64_t pass) { return enum_from("pass", pass, Pass::backward_bias); }

TransposedOptions transposed_options_from(const faltung_options* given, const TensorView& image) {
  const faltung_options read =
      read_struct("options", given, FALTUNG_OPTIONS_INIT, first_options_size);
  if (read.flags >= std::uint64_t{2} * FALTUNG_FORBID_TRANSFORMS) {
    reject("flags is {:#x}, expected only the bits that faltung.h names", read.flags);
  }
  const auto has = [&](std::uint64_t flag) { return (read.flags & flag) != 0; };
  const int axes = std::max(image.desc.shape.size() - 2, 1);
  Padding padding =
      Padding::uneven(dims_from(read.padding_before, axes), dims_from(read.padding_after, axes));
  padding.rule = enum_from("padding_rule", read.padding_rule, Padding::Rule::full);
  Dims upsample = dims_from(read.upsample, axes);
  for (int axis = 0; axis < axes; ++axis) upsample[axis] += upsample[axis] == 0 ? 1 : 0;
  const auto or_one = [](double factor) { return factor == 0 ? 1 : factor; };
  return {
      {.stride = dims_from(read.stride, axes),
       .padding = padding,
       .dilation = dims_from(read.dilation, axes),
       .groups = read.groups,
       .flip = has(FALTUNG_FLIP),
       .alpha = read.alpha,
       .beta = read.beta,
       .activation = activation_from("activation", read.activation),
       .math = {.allow_tf32 = has(FALTUNG_ALLOW_TF32),
                .allow_half_accumulation = has(FALTUNG_ALLOW_HALF_ACCUMULATION),
                .deterministic = has(FALTUNG_DETERMINISTIC),
                .allow_transforms = !has(FALTUNG_FORBID_TRANSFORMS)},
       .prologue = {activation_from("input_activation", read.input_activation), read.input_slope,
                    enum_from("padding_mode", read.padding_mode, PaddingMode::circular), upsample,
                    enum_from("join", read.join, JoinAxis::time)},
       .slope = read.slope,
       .gamma = or_one(read.gamma),
       .norm = {enum_from("norm", read.norm, NormKind::l2), read.norm_epsilon,
                or_one(read.norm_factor)}},
      dims_from(read.output_padding, axes)};
}

Options options_from(const faltung_options* given, const TensorView& image) {
  const auto [options, output_padding] = transposed_options_from(given, image);
  if (std::ranges::any_of(output_padding, [](std::int64_t extra) { return extra != 0; })) {
    reject("output_padding is {}, expected 0 unless the convolution is transposed",
           to_string(output_padding));
  }
  return options;
}

Settings settings_from(const faltung_settings* given) {
  const faltung_settings read =
      read_struct("settings", given, FALTUNG_SETTINGS_INIT, first_settings_size);
  Settings settings{.warmup_calls = read.warmup_calls};
  if (read.store != nullptr) settings.store = StoreSettings::parse(read.store);
  if (read.workspace_limit != nullptr) {
    settings.workspace_limit = WorkspaceLimit::parse(read.workspace_limit);
  }
  if (read.log != nullptr) {
    settings.log = [read](std::string_view line) {
      read.log(read.context, std::string(line).c_str());
    };
  }
  if (read.allocate != nullptr) {
    settings.allocator.allocate = [read](std::size_t bytes, Device device, Stream stream) {
      return read.allocate(read.context, bytes, to_dlpack(device), stream.handle);
    };
  }
  if (read.cached_bytes != nullptr) {
    settings.allocator.cached_bytes = [read](Device device) {
      return read.cached_bytes(read.context, to_dlpack(device));
    };
  }
  if (read.release != nullptr) {
    settings.allocator.release = [read](void* memory, Device device) {
      read.release(read.context, memory, to_dlpack(device));
    };
  }
  return settings;
}

Selection selection_from(const faltung_selection* given) {
  const faltung_selection read =
      read_struct("selection", given, FALTUNG_SELECTION_INIT, first_selection_size);
  const auto pin = [&](int pass) { return read.pins[pass] == nullptr ? "" : read.pins[pass]; };
  Selection selection{.pins = {pin(FALTUNG_FORWARD), pin(FALTUNG_BACKWARD_DATA),
                               pin(FALTUNG_BACKWARD_FILTER), pin(FALTUNG_BACKWARD_BIAS)}};
  if (read.mode != FALTUNG_UNSET) selection.mode = enum_from("mode", read.mode, Select::deferred);
  if (read.retune != FALTUNG_UNSET) {
    selection.retune = enum_from("retune", read.retune, Retune::always);
  }
  if (read.tuning_seconds != double{FALTUNG_UNSET}) selection.tuning_seconds = read.tuning_seconds;
  if (read.strict != FALTUNG_UNSET) selection.strict = read.strict != 0;
  if (read.workspace_per_call < FALTUNG_UNSET) {
    reject("workspace_per_call is {}, expected bytes or FALTUNG_UNSET", read.workspace_per_call);
  }
  if (read.workspace_per_call >= 0) selection.workspace_per_call = read.workspace_per_call;
  return selection;
}

void write_statistics(const Statistics& totals, faltung_statistics* target) {
  const std::size_t size = required("totals", target).size;
  check_struct_size("totals", size, first_statistics_size);
  const faltung_statistics all{.size = size,
                               .cache_hits = totals.cache_hits,
                               .selections = totals.selections,
                               .store_hits = totals.store_hits,
                               .tunings = totals.tunings,
                               .compilations = totals.compilations,
                               .fallbacks = totals.fallbacks,
                               .barred = totals.barred,
                               .unchecked = totals.unchecked,
                               .selecting_seconds = totals.selecting_seconds,
                               .workspace_bytes = totals.workspace_bytes,
                               .peak_workspace_bytes = totals.peak_workspace_bytes};
  std::memcpy(target, &all, std::min(size, sizeof(all)));
}

}  // namespace faltung::c
