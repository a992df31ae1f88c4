#include "cuda/runtime/driver.hpp"

#include <fmt/core.h>

#include "runtime/backend.hpp"
#include "runtime/fork.hpp"

namespace faltung::cuda {
namespace {

constexpr std::uint64_t no_process = ~std::uint64_t{0};
constexpr const char* forked_too_late =
    "CUDA cannot be used in a process that was forked after its parent had started it. Start the "
    "process afresh, as multiprocessing's \"spawn\" does";

void check_with(const Driver& api, CUresult result, std::string_view action) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  api.cuGetErrorString(result, &text);
  const std::string message = fmt::format("CUDA could not {}: {} (error {})", action,
                                          text == nullptr ? "" : text, static_cast<int>(result));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  throw Error(message);
}

CUdevice device_at(int index) {
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, index), "find the device");
  return device;
}

}  // namespace

void expect_same_process() {
  // Noted before anything that another thread's fork could leave half done.
  static constinit std::atomic<std::uint64_t> first_user = no_process;
  std::uint64_t user = first_user.load(std::memory_order_relaxed);
  if (user == no_process) first_user = user = fork_generation();
  if (user != fork_generation()) throw Error(forked_too_late);
}

const Driver& driver() {
  expect_same_process();
  static const Driver* const instance = [] {
    const Driver api;
    const CUresult result = api.cuInit(0);
    // The parent has started it through another library.
    if (result == CUDA_ERROR_NOT_INITIALIZED && fork_generation() > 0) throw Error(forked_too_late);
    check_with(api, result, "start");
    // Never freed, since an engine with static lifetime needs it to the very end.
    return new Driver(api);
  }();
  return *instance;
}

void check(CUresult result, std::string_view action) { check_with(driver(), result, action); }

std::mutex& module_mutex() noexcept {
  static constinit std::mutex mutex;
  return mutex;
}

int device_attribute(int index, CUdevice_attribute attribute) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, attribute, device_at(index)), "query the device");
  return value;
}

Context::Context(int index) : index_(index), device_(device_at(index)) {
  check(driver_.cuDevicePrimaryCtxRetain(&context_, device_), "open the device");
}

Context::~Context() { driver_.cuDevicePrimaryCtxRelease(device_); }

// A failure here shows in the next call that needs the context.
Context::Scope::Scope(const Context& context) noexcept : driver_(context.driver_) {
  CUcontext current = nullptr;
  driver_.cuCtxGetCurrent(&current);
  pushed_ =
      current != context.context_ && driver_.cuCtxPushCurrent(context.context_) == CUDA_SUCCESS;
}

Context::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) driver_.cuCtxPopCurrent(&popped);
}

Context::SideScope::SideScope(const Context& context) noexcept
    : scope_(context), driver_(context.driver_) {
  driver_.cuThreadExchangeStreamCaptureMode(&other_mode_);
}

Context::SideScope::~SideScope() { driver_.cuThreadExchangeStreamCaptureMode(&other_mode_); }

}  // namespace faltung::cuda
