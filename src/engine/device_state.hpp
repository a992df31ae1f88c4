// All that an engine keeps for one device. Plans share it, so that they outlive their engine.
#pragma once

#include <memory>

#include "engine/caller_heap.hpp"
#include "engine/plan_cache.hpp"
#include "engine/run_clock.hpp"
#include "faltung/engine.hpp"
#include "runtime/fork.hpp"
#include "runtime/memory.hpp"
#include "runtime/workspace.hpp"

namespace faltung {

struct DeviceState {
  /// It stays alive for as long as a captured graph needs its workspace or its kernels.
  static std::shared_ptr<DeviceState> open(std::shared_ptr<EngineContext> engine_context,
                                           std::unique_ptr<Backend> backend, Registry registry);

  static std::shared_ptr<DeviceState> open(std::shared_ptr<EngineContext> engine_context,
                                           Device device);
  /// The same, or its stand-in for a forked child or a call from a callback. Throws Error for a GPU
  /// in a child.
  static const std::shared_ptr<DeviceState>& for_caller(const std::shared_ptr<DeviceState>& device);

  DeviceState(std::shared_ptr<EngineContext> shared, std::unique_ptr<Backend> opened,
              Registry registry);

  /// Both throw InvalidArgument for an address that is not on the device.
  void check_reach(std::string_view name, const void* address, Stream stream) const;
  void check_reach(const Problem& problem, const Tensors& tensors, Stream stream) const;

  // `tensors` have been checked against the problem.
  void call(const Problem& problem, const PolicyPtr& policy, const Tensors& tensors, Stream stream);
  void run(const Problem& problem, const Choice& choice, const Tensors& tensors, Stream stream);
  void run_in(void* scratch, const Problem& problem, const Choice& choice, const Tensors& tensors,
              Stream stream);

  /// The choice with a filter of its own, made from `w`.
  ChoicePtr with_filter(const Problem& problem, const Choice& choice, const void* w, Stream stream);

  void reset();

  std::shared_ptr<EngineContext> engine_context;
  std::unique_ptr<Backend> backend;
  CallerHeap heap;
  PlanCache plan_cache;
  /// After the plan cache, since the plans that it holds for graphs must go before their
  /// algorithms.
  Workspace workspace;
  RunClock clock;

 private:
  void run_or_fall_back(const Problem& problem, const Choice& first, const Tensors& tensors,
                        Stream stream, std::optional<GraphId> graph);
  void launch(const Problem& problem, const Executable& plan, Tensors tensors, void* scratch,
              Stream stream, bool is_captured);

  std::uint64_t generation_ = fork_generation();
  PerProcess<std::shared_ptr<DeviceState>> stand_in_;
};

struct Buffer::State {
  std::shared_ptr<DeviceState> device;
  Memory memory;
};

}  // namespace faltung
