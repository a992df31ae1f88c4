#include "cuda/runtime/jit.hpp"

#include <fmt/core.h>

#include <array>

#include "cuda/runtime/description.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "runtime/backend.hpp"
#include "runtime/digest.hpp"
#include "runtime/thread_flag.hpp"

namespace faltung::cuda {
namespace {

// After the template, so that profilers show which kernel ran.
std::string entry_name(const KernelSpec& spec) {
  return "faltung_" + spec.function.substr(0, spec.function.find('<'));
}

// Drivers before 12.3 cannot capture such a launch in a graph.
bool can_start_early(const GpuLimits& limits) {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "read its version");
  return limits.architecture >= 90 && version >= 12030;
}

bool is_capturing(Stream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return !is_default(stream) &&
         driver().capture_info(native(stream), &status, nullptr, nullptr, nullptr, nullptr) ==
             CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

}  // namespace

std::string source_of(const KernelSpec& spec) {
  return fmt::format(
      "#include \"cuda/{}\"\n"
      "using namespace faltung::cuda;\n"
      "extern \"C\" __global__ void __launch_bounds__({}, {})\n"
      "{}(const __grid_constant__ {} arguments) {{ {}{}(arguments); }}\n",
      spec.header, spec.threads, spec.resident_blocks, entry_name(spec), spec.arguments_type,
      spec.waits_itself ? "" : "if (previous_kernel_has_ended()) ", spec.function);
}

KernelKey key_of(const KernelSpec& spec, int architecture) {
  return {describe_compiler(architecture, fmt::format("cuda/{}", spec.header)), spec.function,
          source_of(spec)};
}

Jit::Jit(const Context& context, KernelCache& cache)
    : context_(context),
      cache_(cache),
      limits_(limits_of(context.index())),
      can_start_early_(can_start_early(limits_)) {}

Jit::~Jit() {
  const Context::SideScope scope(context_);
  if (!modules_.empty()) context_.api().cuCtxSynchronize();
  const std::scoped_lock unloading(module_mutex());
  for (CUmodule module : modules_) context_.api().cuModuleUnload(module);
}

Kernel Jit::load(const KernelSpec& spec) {
  CUfunction function = function_of(spec);
  CUlaunchConfig shape{};
  shape.gridDimY = shape.gridDimZ = shape.blockDimY = shape.blockDimZ = 1;
  shape.blockDimX = spec.threads;
  shape.sharedMemBytes = spec.shared_bytes;
  shape.numAttrs = spec.starts_early && can_start_early_ ? 1 : 0;
  // Outside a graph the host takes longer to launch than this saves, and a profile would count the
  // wait as the kernel's time.
  const bool needs_graph = shape.numAttrs > 0 && !spec.waits_itself;
  return [this, function, shape, needs_graph](std::int64_t blocks, const void* arguments,
                                              Stream stream) {
    if (blocks == 0) return;
    CUlaunchAttribute early{};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig config = shape;
    config.gridDimX = static_cast<unsigned>(blocks);
    config.hStream = native(stream);
    config.attrs = &early;
    const Context::Scope scope(context_);
    if (needs_graph && !is_capturing(stream)) config.numAttrs = 0;
    std::array parameters{const_cast<void*>(arguments)};
    check(driver().cuLaunchKernelEx(&config, function, parameters.data(), nullptr),
          "launch a kernel");
  };
}

TensorMapper Jit::mapper_for(const TileSpec& spec) { return make_tensor_mapper(context_, spec); }

CUfunction Jit::function_of(const KernelSpec& spec) {
  const std::string source = source_of(spec);
  if (CUfunction function = known(source)) return function;
  std::optional<KeyedMutex::Lock> building;
  if (!NoCompiling::holds()) building.emplace(building_, source);
  if (CUfunction function = known(source)) return function;
  const KernelKey key = key_of(spec, limits_.architecture);
  CUfunction function = load_stored(key, spec);
  if (function == nullptr) {
    if (!building) throw Error(fmt::format("its kernel {} is not compiled", hex_digest_of(source)));
    function = build(key, spec);
  }
  const std::scoped_lock lock(mutex_);
  functions_[source] = function;
  return function;
}

CUfunction Jit::known(const std::string& source) {
  const std::scoped_lock lock(mutex_);
  if (const auto failure = failures_.find(source); failure != failures_.end())
    throw Error(failure->second);
  const auto found = functions_.find(source);
  return found == functions_.end() ? nullptr : found->second;
}

CUfunction Jit::load_stored(const KernelKey& key, const KernelSpec& spec) {
  const std::optional<std::string> stored = cache_.find(key);
  try {
    return stored ? load_binary(*stored, spec) : nullptr;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error&) {
    // A binary that does not load is a miss.
    return nullptr;
  }
}

CUfunction Jit::build(const KernelKey& key, const KernelSpec& spec) {
  const std::shared_ptr<void> claim = cache_.claim(key);
  if (CUfunction function = load_stored(key, spec)) return function;
  try {
    const std::string binary = compile_kernel(key.source, limits_.architecture);
    cache_.count_compilation();
    cache_.keep(key, binary);
    return load_binary(binary, spec);
  } catch (const OutOfMemory&) {
    // Unlike a compiler's error, this one may be gone next time.
    throw;
  } catch (const Error& error) {
    const std::scoped_lock lock(mutex_);
    failures_[key.source] = error.what();
    throw;
  }
}

CUfunction Jit::load_binary(const std::string& binary, const KernelSpec& spec) {
  const Context::SideScope scope(context_);
  const std::scoped_lock loading(module_mutex());
  CUmodule module = nullptr;
  check(driver().cuModuleLoadData(&module, binary.data()), "load a kernel");
  {
    const std::scoped_lock lock(mutex_);
    modules_.push_back(module);
  }
  CUfunction function = nullptr;
  check(driver().cuModuleGetFunction(&function, module, entry_name(spec).c_str()), "find a kernel");
  if (spec.shared_bytes > 0) {
    check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      spec.shared_bytes),
          "give a kernel its shared memory");
  }
  return function;
}

}  // namespace faltung::cuda
