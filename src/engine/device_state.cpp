#include "engine/device_state.hpp"

#include <fmt/format.h>

#include <chrono>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "engine/own_filter.hpp"
#include "planner/tune/host_race.hpp"
#include "problem/checked.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"

namespace faltung {
namespace {

// Devices whose engine is gone while a graph lives on. The driver tells of a graph's end in a
// callback that must not free anything, so they are looked at whenever another device closes.
class Retired {
 public:
  static Retired& instance() {
    // Never freed, since graphs may run to the very end.
    static auto* const retired = new PerProcess<Retired>();
    return retired->get();
  }

  void add(std::unique_ptr<DeviceState> device) {
    const std::scoped_lock lock(mutex_);
    devices_.push_back(std::move(device));
  }

  void sweep() {
    const std::scoped_lock lock(mutex_);
    std::erase_if(devices_, [](const auto& device) { return !device->workspace.serves_graphs(); });
  }

 private:
  std::mutex mutex_;
  std::list<std::unique_ptr<DeviceState>> devices_;
};

void close(DeviceState* closing) {
  std::unique_ptr<DeviceState> device(closing);
  device->plan_cache.close();
  // That callback comes on another thread, a moment after the graph is destroyed.
  for (int waits = 0; waits < 20 && device->workspace.serves_graphs(); ++waits) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (device->workspace.serves_graphs()) {
    device->workspace.trim();
    device->heap.abandon();
    Retired::instance().add(std::move(device));
  }
  Retired::instance().sweep();
}

}  // namespace

std::shared_ptr<DeviceState> DeviceState::open(std::shared_ptr<EngineContext> engine_context,
                                               std::unique_ptr<Backend> backend,
                                               Registry registry) {
  return {new DeviceState(std::move(engine_context), std::move(backend), std::move(registry)),
          [](DeviceState* device) {
            if (device->generation_ == fork_generation()) close(device);
          }};
}

std::shared_ptr<DeviceState> DeviceState::open(std::shared_ptr<EngineContext> engine_context,
                                               Device device) {
  if (device.kind == Device::Kind::cuda) {
    auto [backend, registry] = cuda::open_device(device.index, engine_context->store_cache);
    return open(std::move(engine_context), std::move(backend), std::move(registry));
  }
  if (device != Device::cpu()) reject("the CPU has index {}, expected 0", device.index);
  return open(std::move(engine_context), cpu::make_backend(), cpu::make_registry());
}

const std::shared_ptr<DeviceState>& DeviceState::for_caller(
    const std::shared_ptr<DeviceState>& device) {
  const bool is_inherited = device->generation_ != fork_generation();
  const EngineContext& engine_context = *device->engine_context;
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): a copy would cost every call.
  if (!is_inherited && callback_depth() <= engine_context.depth) return device;
  return for_caller(device->stand_in_.get([&] {
    const int depth = engine_context.depth + (is_inherited ? 0 : 1);
    return open(std::make_shared<EngineContext>(engine_context.settings, depth),
                device->backend->device());
  }));
}

DeviceState::DeviceState(std::shared_ptr<EngineContext> shared, std::unique_ptr<Backend> opened,
                         Registry registry)
    : engine_context(std::move(shared)),
      backend(std::move(opened)),
      heap(*backend, engine_context->settings.allocator),
      plan_cache({*backend, heap, workspace, engine_context->telemetry,
                  engine_context->settings.interrupt},
                 std::move(registry), *engine_context),
      workspace(*backend, heap, engine_context->settings.workspace_limit) {}

void DeviceState::check_reach(std::string_view name, const void* address, Stream stream) const {
  if (address == nullptr || backend->can_reach(address, stream)) return;
  reject("{} is at {}, which is host memory or none, expected memory of {}", name,
         fmt::ptr(address), to_string(backend->device()));
}

void DeviceState::check_reach(const Problem& problem, const Tensors& tensors, Stream stream) const {
  for (const OperandEntry& entry : problem.operands()) {
    if (entry.desc.element_count() > 0)
      check_reach(name_in(problem.pass(), entry.operand), tensors.address_of(entry), stream);
  }
  if (problem.output().element_count() > 0) check_reach("the residual", tensors.residual, stream);
}

void DeviceState::call(const Problem& problem, const PolicyPtr& policy, const Tensors& tensors,
                       Stream stream) {
  const std::optional<GraphId> graph = backend->capture_on(stream);
  const ChoicePtr choice = plan_cache.for_call(problem, policy, {stream, graph.has_value()});
  run_or_fall_back(problem, *choice, tensors, stream, graph);
}

void DeviceState::run(const Problem& problem, const Choice& choice, const Tensors& tensors,
                      Stream stream) {
  run_or_fall_back(problem, choice, tensors, stream, backend->capture_on(stream));
}

void DeviceState::run_in(void* scratch, const Problem& problem, const Choice& choice,
                         const Tensors& tensors, Stream stream) {
  const std::optional<GraphId> graph = backend->capture_on(stream);
  // The graph still needs the plan's kernels.
  if (graph) workspace.lease_for_graph(*graph, stream, 0, choice.claim, choice.plan);
  launch(problem, *choice.plan, tensors, scratch, stream, graph.has_value());
}

ChoicePtr DeviceState::with_filter(const Problem& problem, const Choice& choice, const void* w,
                                   Stream stream) {
  const Claim claim = firm_claim_for(problem);
  const std::size_t bytes = choice.plan->prepared_bytes() > 0 ? choice.plan->workspace_bytes() : 0;
  const std::optional<Workspace::Lease> lease = workspace.lease(stream, bytes, claim);
  if (!lease) {
    throw OutOfMemory(fmt::format("there is no room for the {} bytes of workspace that {} needs",
                                  bytes, to_string(choice.candidate)));
  }
  return std::make_shared<Choice>(Choice{
      std::make_shared<OwnFilter>(*backend, choice.plan, problem.w(), w, lease->data(), stream),
      choice.candidate, choice.request, claim});
}

void DeviceState::reset() {
  plan_cache.forget();
  workspace.trim();
}

void DeviceState::run_or_fall_back(const Problem& problem, const Choice& first,
                                   const Tensors& tensors, Stream stream,
                                   std::optional<GraphId> graph) {
  ChoicePtr fallback;
  // Each fallback needs less than the one before, and a lease of nothing cannot fail.
  for (const Choice* choice = &first;; choice = fallback.get()) {
    const std::size_t bytes = choice->candidate.workspace_bytes;
    const std::optional<Workspace::Lease> lease =
        graph ? workspace.lease_for_graph(*graph, stream, bytes, choice->claim, choice->plan)
              : workspace.lease(stream, bytes, choice->claim);
    if (lease) {
      if (fallback) engine_context->telemetry.add(&Statistics::fallbacks);
      try {
        return launch(problem, *choice->plan, tensors, lease->data(), stream, graph.has_value());
      } catch (const HostRefusal&) {
        if (!choice->is_pending) throw;
      }
    }
    if (choice->claim != Claim::modest) {
      throw OutOfMemory(fmt::format(
          "there is no room for the {} bytes of workspace that {} needs for {}, with a budget of "
          "{}. It is deterministic, has its own filter or was asked for by name, so no other "
          "algorithm may stand in",
          bytes, to_string(choice->candidate), to_string(problem),
          workspace.budget(choice->claim)));
    }
    fallback = plan_cache.fallback_of(*choice, problem, {stream, graph.has_value()});
  }
}

void DeviceState::launch(const Problem& problem, const Executable& plan, Tensors tensors,
                         void* scratch, Stream stream, bool is_captured) {
  if (tensors.residual != nullptr && !plan.reads_residual()) {
    const void* const residual = std::exchange(tensors.residual, nullptr);
    const std::size_t bytes = problem.output().element_count() * size_of(problem.dtype());
    if (residual != tensors.out && bytes > 0)
      backend->queue_copy(tensors.out, residual, bytes, stream);
  }
  const auto work = [&](Stream on) { plan.run(tensors, scratch, on); };
  if (engine_context->settings.time_runs && !is_captured) {
    clock.add(backend->run_timed(work, stream));
  } else {
    work(stream);
  }
}

}  // namespace faltung
