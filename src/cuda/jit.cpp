#include "cuda/jit.hpp"

#include <fmt/core.h>

#include <array>

#include "cuda/nvrtc.hpp"
#include "runtime/backend.hpp"

namespace faltung::cuda {
namespace {

// After the template, so that profilers show which kernel ran.
std::string entry_name(const KernelSpec& spec) {
  return "faltung_" + spec.function.substr(0, spec.function.find('<'));
}

}  // namespace

std::string source_of(const KernelSpec& spec) {
  return fmt::format(
      "#include \"cuda/kernels/{}\"\n"
      "using namespace faltung::cuda;\n"
      "extern \"C\" __global__ void __launch_bounds__({}, {})\n"
      "{}(const __grid_constant__ {} arguments) {{ {}(arguments); }}\n",
      spec.header, spec.threads, spec.resident_blocks, entry_name(spec), spec.arguments_type,
      spec.function);
}

Jit::Jit(const Context& context, KernelCache& cache)
    : context_(context),
      cache_(cache),
      architecture_(
          10 * device_attribute(context.index(), CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
          device_attribute(context.index(), CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)),
      multiprocessors_(
          device_attribute(context.index(), CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)) {}

Jit::~Jit() {
  const Context::SideScope scope(context_);
  if (!modules_.empty()) context_.api().cuCtxSynchronize();
  for (CUmodule module : modules_) context_.api().cuModuleUnload(module);
}

Kernel Jit::load(const KernelSpec& spec) {
  const std::string source = source_of(spec);
  std::shared_future<CUfunction> future;
  {
    const std::scoped_lock lock(mutex_);
    auto& known = functions_[source];
    if (!known.valid()) {
      known = std::async(std::launch::deferred, &Jit::build, this,
                         KernelKey{describe_compiler(architecture_), spec.function, source},
                         entry_name(spec));
    }
    future = known;
  }
  CUfunction function = nullptr;
  try {
    function = future.get();
  } catch (const OutOfMemory&) {
    // Unlike a compiler's error, this one may be gone next time.
    const std::scoped_lock lock(mutex_);
    functions_.erase(source);
    throw;
  }
  return [this, function, threads = spec.threads](std::int64_t blocks, const void* arguments,
                                                  Stream stream) {
    if (blocks == 0) return;
    const Context::Scope scope(context_);
    std::array parameters{const_cast<void*>(arguments)};
    check(driver().cuLaunchKernel(function, static_cast<unsigned>(blocks), 1, 1, threads, 1, 1, 0,
                                  native(stream), parameters.data(), nullptr),
          "launch a kernel");
  };
}

CUfunction Jit::build(const KernelKey& key, const std::string& entry) {
  if (const std::optional<std::string> stored = cache_.find(key)) {
    try {
      return load_binary(*stored, entry);
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // A binary that does not load is a miss.
    }
  }
  const std::string cubin = compile_to_cubin(key.source, architecture_);
  cache_.count_compilation();
  cache_.keep(key, cubin);
  return load_binary(cubin, entry);
}

CUfunction Jit::load_binary(const std::string& cubin, const std::string& entry) {
  const Context::SideScope scope(context_);
  CUmodule module = nullptr;
  check(driver().cuModuleLoadData(&module, cubin.data()), "load a kernel");
  {
    const std::scoped_lock lock(mutex_);
    modules_.push_back(module);
  }
  CUfunction function = nullptr;
  check(driver().cuModuleGetFunction(&function, module, entry.c_str()), "find a kernel");
  return function;
}

}  // namespace faltung::cuda
