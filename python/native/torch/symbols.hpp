// The functions of PyTorch's library, for libtorch.cpp alone.
#pragma once

#include <dlfcn.h>
#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <optional>
#include <tuple>

#include "faltung/error.hpp"

namespace faltung::python::libtorch {

// The layouts of at::Tensor, which is what a handle points to, and of c10::ArrayRef.
struct TensorValue {
  // A destructor of its own makes functions return it in memory, as they do at::Tensor.
  ~TensorValue() {}  // NOLINT(modernize-use-equals-default)

  void* implementation;
};

struct ArrayRef {
  const std::int64_t* data;
  std::size_t size;
};

struct Symbols {
  /// Converts to any pointer to a function.
  struct Symbol {
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }

    void* address;
  };

  Symbol find(const char* name) const {
    void* const address = library == nullptr ? nullptr : dlsym(library, name);
    if (address != nullptr) return {address};
    throw Error(fmt::format("this PyTorch has no {}: a newer Faltung may support it", name));
  }

  using Status = std::int32_t;
  using Word = std::uint64_t;
  using BoxedKernel = void(Word* stack, Word arguments, Word results);
  using Integers = const std::int64_t*;

  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* cuda_library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);

  // The stable C interface, as of PyTorch 2.10.
  static constexpr Word version = Word{2} << 56U | Word{10} << 48U;
  Status (*new_library)(const char* space, const char* key, const char* file, std::uint32_t line,
                        void**) = find("aoti_torch_library_init_impl");
  Status (*set_kernel)(void* library, const char* name, BoxedKernel*,
                       Word version) = find("torch_library_impl");
  Status (*delete_library)(void*) = find("aoti_torch_delete_library_object");
  Status (*list_size)(void*, std::size_t*) = find("torch_list_size");
  Status (*list_item)(void*, std::size_t, Word*) = find("torch_list_get_item");
  Status (*delete_list)(void*) = find("torch_delete_list");
  Status (*new_undefined)(void**) = find("aoti_torch_new_uninitialized_tensor");
  Status (*new_handle)(void*, void**) = find("aoti_torch_new_tensor_handle");
  Status (*from_blob)(void*, std::int64_t rank, Integers shape, Integers strides,
                      std::int64_t offset, std::int32_t dtype, std::int32_t device_type,
                      std::int32_t device_index,
                      void**) = find("aoti_torch_create_tensor_from_blob");
  Status (*clone)(void*, void**) = find("aoti_torch_clone");
  Status (*copy)(void* to, void* from, std::int32_t is_non_blocking) = find("aoti_torch_copy_");
  Status (*delete_tensor)(void*) = find("aoti_torch_delete_tensor_object");
  Status (*is_defined)(void*, bool*) = find("aoti_torch_is_defined");
  Status (*rank)(void*, std::int64_t*) = find("aoti_torch_get_dim");
  Status (*shape)(void*, Integers*) = find("aoti_torch_get_sizes");
  Status (*strides)(void*, Integers*) = find("aoti_torch_get_strides");
  Status (*dtype)(void*, std::int32_t*) = find("aoti_torch_get_dtype");
  Status (*device_type)(void*, std::int32_t*) = find("aoti_torch_get_device_type");
  Status (*device_index)(void*, std::int32_t*) = find("aoti_torch_get_device_index");
  Status (*address)(void*, void**) = find("torch_get_const_data_ptr");
  Status (*parallel_for)(std::int64_t begin, std::int64_t end, std::int64_t grain,
                         void (*)(std::int64_t begin, std::int64_t end, void*),
                         void*) = find("torch_parallel_for");
  Status (*new_device_guard)(std::int32_t index, void**) = find("aoti_torch_create_device_guard");
  Status (*delete_device_guard)(void*) = find("aoti_torch_delete_device_guard");

  std::int32_t constant(const char* name) const {
    std::int32_t (*const read)() = find(name);
    return read();
  }

  std::int32_t cpu = constant("aoti_torch_device_type_cpu");
  std::int32_t cuda = constant("aoti_torch_device_type_cuda");
  /// In the order of DType.
  std::array<std::int32_t, 4> dtypes{
      constant("aoti_torch_dtype_float64"), constant("aoti_torch_dtype_float32"),
      constant("aoti_torch_dtype_float16"), constant("aoti_torch_dtype_bfloat16")};

  // That interface has no way to read the settings, and it turns every exception into a status,
  // which would lose PyTorch's errors. So these are C++ functions. Their names spell out their
  // parameters: one that changes is not found.
  using In = const TensorValue&;
  TensorValue (*convolution)(In x, In w, const std::optional<TensorValue>& bias, ArrayRef stride,
                             ArrayRef padding, ArrayRef dilation, bool transposed,
                             ArrayRef output_padding, std::int64_t groups) =
      find(
          "_ZN2at6native11convolutionERKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefIlEESA_SA_"
          "bSA_l");
  std::tuple<TensorValue, TensorValue, TensorValue> (*convolution_backward)(
      In dy, In x, In w, std::optional<ArrayRef> bias_sizes, ArrayRef stride, ArrayRef padding,
      ArrayRef dilation, bool transposed, ArrayRef output_padding, std::int64_t groups,
      std::array<bool, 3> mask) =
      find(
          "_ZN2at6native20convolution_backwardERKNS_6TensorES3_S3_N3c1016OptionalArrayRefIlEENS4_"
          "8ArrayRefIlEES8_S8_bS8_lSt5arrayIbLm3EE");
  // Inductor's code allocates with these too. They spare two turns through the dispatcher.
  TensorValue (*empty_on_cpu)(ArrayRef shape, ArrayRef strides, std::int8_t dtype, bool is_pinned) =
      find("_ZN2at6detail17empty_strided_cpuEN3c108ArrayRefIlEES3_NS1_10ScalarTypeEb");
  struct DeviceValue {
    std::int8_t type;
    std::int8_t index;
  };
  /// Null in a PyTorch without CUDA.
  TensorValue (*empty_on_cuda)(ArrayRef shape, ArrayRef strides, std::int8_t dtype,
                               std::optional<DeviceValue>) = Symbol{
      cuda_library == nullptr ? nullptr
                              : dlsym(cuda_library,
                                      "_ZN2at6detail18empty_strided_cudaEN3c108ArrayRefIlEES3_NS1_"
                                      "10ScalarTypeESt8optional"
                                      "INS1_6DeviceEE")};
  void* (*context)() = find("_ZN2at13globalContextEv");
  using Switch = bool (*)(void* context);
  std::array<Switch, 5> switches{
      find("_ZNK2at7Context23deterministicAlgorithmsEv"),
      find("_ZNK2at7Context18deterministicCuDNNEv"), find("_ZNK2at7Context16userEnabledCuDNNEv"),
      find("_ZNK2at7Context14benchmarkCuDNNEv"), find("_ZNK2at7Context17userEnabledMkldnnEv")};
  static constexpr int on_cuda = 1;
  static constexpr int on_onednn = 2;
  static constexpr int in_convolutions = 1;
  int (*precision)(void* context, int backend, int operation) =
      find("_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE");
  bool (*is_profiling)() = find("_ZN5torch8profiler4impl15profilerEnabledEv");
  /// Null in a PyTorch without TorchScript.
  void* const& (*tracing_state)() = Symbol{
      dlsym(library, "_ZN5torch3jit6tracer15getTracingStateEv")};
};

}  // namespace faltung::python::libtorch
