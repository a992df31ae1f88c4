#include "cuda/runtime/cuda_backend.hpp"

#include <fmt/core.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <tuple>

#include "cuda/runtime/inspector.hpp"
#include "cuda/runtime/stream_hold.hpp"

namespace faltung::cuda {
namespace {

constexpr double time_slice_seconds = 2e-3;
// The driver hands out a GPU's addresses in pieces of 2 MiB.
constexpr unsigned page_bits = 21;

bool host_can_read(const void* address) {
  char byte = 0;
  const iovec to{&byte, 1};
  const iovec from{const_cast<void*>(address), 1};
  return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1;
}

CUdeviceptr device_address(const void* address) { return std::bit_cast<CUdeviceptr>(address); }

double seconds_between(CUevent start, CUevent stop) {
  float milliseconds = 0;
  check(driver().elapsed_time(&milliseconds, start, stop), "read its clock");
  return milliseconds * 1e-3;
}

// Programs take turns on a GPU. A late start shows another, which can cut into a long run only.
double delay_of(double seconds, double waited) {
  const bool is_shared = waited - seconds > time_slice_seconds / 2;
  return is_shared ? std::max(0.0, seconds - time_slice_seconds / 2) : 0;
}

}  // namespace

template <class Object>
std::shared_ptr<Object> CudaBackend::own(Object* object, CUresult (*destroy)(Object*)) const {
  return {object, [this, destroy](Object* owned) {
            const Context::SideScope scope(context_);
            if (owned != nullptr) destroy(owned);
          }};
}

CudaBackend::CudaBackend(int index, KernelCache& kernels)
    : context_(index), jit_(context_, kernels) {
  const Context::SideScope scope(context_);
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  stream_ = own(stream, driver().cuStreamDestroy);
  start_ = make_event();
  stop_ = make_event();
}

std::shared_ptr<CUevent_st> CudaBackend::make_event() const {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "create an event");
  return own(event, driver().cuEventDestroy);
}

std::string CudaBackend::fingerprint() const {
  std::call_once(described_, [&] { fingerprint_ = fingerprint_of(context_.index()); });
  return fingerprint_;
}

MemoryStatus CudaBackend::memory_status() const {
  const Context::SideScope scope(context_);
  MemoryStatus status{};
  check(driver().cuMemGetInfo(&status.free, &status.total), "measure its free memory");
  return status;
}

std::size_t CudaBackend::cache_bytes_to_defeat() const {
  return device_attribute(context_.index(), CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
}

// Runs are short at any size, and a smaller problem would favour other tiles.
std::optional<WorkSize> CudaBackend::largest_deferred_race() const {
  constexpr double any = std::numeric_limits<double>::infinity();
  return WorkSize{any, any};
}

std::span<const char* const> CudaBackend::shipped_rankings() const {
  return jit_.limits().architecture == 90 ? hopper_rankings() : std::span<const char* const>();
}

Inspector* CudaBackend::inspector() {
  try {
    Kernel kernel = jit_.load(inspection_kernel());
    const std::scoped_lock lock(inspector_mutex_);
    if (!inspector_) inspector_ = make_inspector(*this, std::move(kernel));
    return inspector_.get();
  } catch (const Error&) {
    return nullptr;
  }
}

void* CudaBackend::allocate(std::size_t bytes, Stream /*stream*/) {
  const Context::SideScope scope(context_);
  CUdeviceptr address = 0;
  check(driver().cuMemAlloc(&address, bytes), fmt::format("allocate {} bytes", bytes));
  return std::bit_cast<void*>(address);
}

void CudaBackend::release(void* memory) noexcept {
  const Context::SideScope scope(context_);
  // Freeing waits for the work that is queued on any stream.
  context_.api().cuMemFree(device_address(memory));
}

void CudaBackend::copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  queue_copy(to, from, bytes, stream);
  synchronize(stream);
}

void CudaBackend::queue_copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  const Context::SideScope scope(context_);
  check(driver().cuMemcpyAsync(device_address(to), device_address(from), bytes, native(stream)),
        "copy memory");
}

bool CudaBackend::can_reach(const void* address, Stream stream) const {
  const std::uintptr_t page = std::bit_cast<std::uintptr_t>(address) >> page_bits;
  std::atomic<std::uintptr_t>& known = device_pages_[page % device_pages_.size()];
  if (known.load(std::memory_order_relaxed) == page + 1) return true;
  const Context::Scope scope(context_);
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE};
  unsigned type = 0;
  std::array<void*, 1> values{&type};
  check(
      driver().cuPointerGetAttributes(1, attributes.data(), values.data(), device_address(address)),
      "look up an address");
  if (type == CU_MEMORYTYPE_DEVICE) known.store(page + 1, std::memory_order_relaxed);
  if (type != 0) return true;
  // What a graph allocates is not there before it runs.
  if (capture_on(stream) && !host_can_read(address)) return true;
  return device_attribute(context_.index(),
                          CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES) != 0;
}

void CudaBackend::synchronize(Stream stream) {
  const Context::SideScope scope(context_);
  check(driver().cuStreamSynchronize(native(stream)), "finish its work");
}

void CudaBackend::synchronize_all() noexcept {
  const Context::SideScope scope(context_);
  context_.api().cuCtxSynchronize();
}

std::uintptr_t CudaBackend::queue_identity(Stream stream) const {
  // This handle means a different stream on every thread.
  static thread_local const char this_thread = 0;
  const void* identity = native(stream) == CU_STREAM_PER_THREAD ? &this_thread : stream.handle;
  return is_default(stream) ? 0 : std::bit_cast<std::uintptr_t>(identity);
}

std::optional<GraphId> CudaBackend::capture_on(Stream stream) const {
  // It cannot capture, and asking about it is an error while another stream does.
  if (is_default(stream)) return std::nullopt;
  const Context::Scope scope(context_);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  check(driver().capture_info(native(stream), &status, &id, nullptr, nullptr, nullptr),
        "query the stream");
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
    throw Error("the stream is capturing a graph that an earlier error has spoiled");
  }
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? std::optional<GraphId>(id) : std::nullopt;
}

// The graph's copies and instances share the object. The driver destroys it when the last of them
// is gone and has finished running.
std::weak_ptr<void> CudaBackend::watch_capture(Stream stream) {
  const Context::SideScope scope(context_);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  check(driver().capture_info(native(stream), &status, nullptr, &graph, nullptr, nullptr),
        "query the stream");
  using Life = std::shared_ptr<char>;
  auto owner = std::make_unique<Life>(std::make_shared<char>());
  const std::weak_ptr<void> life = *owner;
  CUuserObject object = nullptr;
  check(driver().cuUserObjectCreate(
            &object, owner.get(), [](void* ended) { delete static_cast<Life*>(ended); }, 1,
            CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
        "watch a graph");
  std::ignore = owner.release();
  const CUresult retained = driver().cuGraphRetainUserObject(graph, object, 1, 0);
  driver().cuUserObjectRelease(object, 1);
  check(retained, "watch a graph");
  return life;
}

std::shared_ptr<void> CudaBackend::leave_captures_alone() {
  return std::make_shared<Context::SideScope>(context_);
}

std::shared_ptr<CUgraph_st> CudaBackend::capture(const Work& work) {
  check(driver().cuStreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
        "begin a graph");
  CUgraph graph = nullptr;
  try {
    work(own_stream());
  } catch (...) {
    driver().cuStreamEndCapture(stream_.get(), &graph);
    own(graph, driver().cuGraphDestroy).reset();
    throw;
  }
  check(driver().cuStreamEndCapture(stream_.get(), &graph), "capture a graph");
  return own(graph, driver().cuGraphDestroy);
}

// The events are nodes of the graph, so the time has neither launches nor the host's delays in it.
Replay CudaBackend::record(const Work& work) {
  const Context::SideScope scope(context_);
  const auto graph = capture([&](Stream stream) {
    const auto mark = [&](CUevent event) {
      check(driver().cuEventRecordWithFlags(event, native(stream), CU_EVENT_RECORD_EXTERNAL),
            "record an event");
    };
    mark(start_.get());
    work(stream);
    mark(stop_.get());
  });
  CUgraphExec instance = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&instance, graph.get(), 0), "prepare a graph");
  return [this, instance = own(instance, driver().cuGraphExecDestroy)] {
    const Context::SideScope replaying(context_);
    check(driver().cuGraphLaunch(instance.get(), stream_.get()), "launch a graph");
    const double launched = now();
    synchronize(own_stream());
    const double waited = now() - launched;
    const double seconds = seconds_between(start_.get(), stop_.get());
    return Sample{seconds, delay_of(seconds, waited)};
  };
}

Replay CudaBackend::record_as_calls(const Work& work, Stream stream) {
  return [this, work, stream] {
    const Context::SideScope scope(context_);
    StreamHold hold(stream);
    const double start = now();
    const Stopwatch stopwatch = run_timed(work, stream);
    const double queueing = now() - start;
    hold.release();
    const double seconds = stopwatch(true).value_or(0);
    return Sample{seconds, delay_of(seconds, hold.seconds_since_end()), queueing};
  };
}

Stopwatch CudaBackend::run_timed(const Work& work, Stream stream) {
  const Context::SideScope scope(context_);
  const auto start = make_event();
  const auto stop = make_event();
  check(driver().cuEventRecordWithFlags(start.get(), native(stream), 0), "record an event");
  work(stream);
  check(driver().cuEventRecordWithFlags(stop.get(), native(stream), 0), "record an event");
  return [this, start, stop](bool wait) -> std::optional<double> {
    const Context::SideScope reading(context_);
    if (!wait && driver().cuEventQuery(stop.get()) == CUDA_ERROR_NOT_READY) return std::nullopt;
    check(driver().cuEventSynchronize(stop.get()), "finish its work");
    return seconds_between(start.get(), stop.get());
  };
}

}  // namespace faltung::cuda
