// The engine's devices and plans. Its one-call convolutions are in calls.cpp.
#include <algorithm>

#include "cuda/cuda.hpp"
#include "engine/algorithm_names.hpp"
#include "engine/engine_state.hpp"
#include "engine/plan_state.hpp"

namespace faltung {

Engine::State::Devices& Engine::State::devices() {
  return own_devices.get([&] { return Devices{std::make_shared<EngineContext>(settings)}; });
}

const std::shared_ptr<DeviceState>& Engine::State::open(Device device) {
  auto& [engine_context, mutex, list] = devices();
  std::unique_lock lock(mutex);
  const auto known =
      std::ranges::find(list, device, [](auto& one) { return one->backend->device(); });
  const auto& state =
      known != list.end() ? *known : list.emplace_back(DeviceState::open(engine_context, device));
  lock.unlock();
  return DeviceState::for_caller(state);
}

std::vector<std::shared_ptr<DeviceState>> Engine::State::opened() {
  Devices& own = devices();
  const std::scoped_lock lock(own.mutex);
  return {own.list.begin(), own.list.end()};
}

Engine::Engine() : Engine(Settings()) {}

Engine::Engine(const Settings& settings)
    : state_(std::make_shared<State>(settings)),
      policy_(overlay(state_->devices().engine_context->settings.selection)) {
  check_algorithm_names(settings.selection.pins);
}

Engine Engine::with(const Selection& selection) const {
  check_algorithm_names(selection.pins);
  Engine engine = *this;
  engine.policy_ = overlay(selection, *policy_);
  return engine;
}

void Engine::wait(const std::function<void(std::size_t done, std::size_t total)>& progress) {
  if (callback_depth() > 0) throw Error("a callback or a signal handler cannot wait for tuning");
  std::vector<std::function<void()>> tunings;
  for (const auto& device : state_->opened())
    std::ranges::move(device->plan_cache.pending(), std::back_inserter(tunings));
  for (std::size_t done = 0; done <= tunings.size(); ++done) {
    if (progress) progress(done, tunings.size());
    if (done < tunings.size()) tunings[done]();
  }
}

Plan Engine::plan(const Problem& problem, Device device) {
  auto state = state_->open(device);
  ChoicePtr choice = state->plan_cache.for_plan(problem, policy_, {});
  return Plan(Plan::State{std::move(state), problem, std::move(choice)});
}

Plan Engine::plan(const Problem& problem, Device device, Stream stream) {
  auto state = state_->open(device);
  const CallerStream caller{stream, state->backend->capture_on(stream).has_value()};
  ChoicePtr choice = state->plan_cache.for_plan(problem, policy_, caller);
  return Plan(Plan::State{std::move(state), problem, std::move(choice)});
}

Plan Engine::plan_for_call(const Problem& problem, Device device, Stream stream) {
  auto state = state_->open(device);
  const CallerStream caller{stream, state->backend->capture_on(stream).has_value()};
  ChoicePtr choice = state->plan_cache.for_call(problem, policy_, caller);
  return Plan(Plan::State{std::move(state), problem, std::move(choice)});
}

Plan Engine::plan(const Problem& problem, Device device, const Candidate& candidate) {
  auto state = state_->open(device);
  ChoicePtr choice = state->plan_cache.for_candidate(problem, *policy_, candidate);
  return Plan(Plan::State{std::move(state), problem, std::move(choice)});
}

std::vector<Candidate> Engine::find(const Problem& problem, Device device) {
  return state_->open(device)->plan_cache.list(problem, policy_);
}

void Engine::compile(const std::vector<Problem>& problems, Device device) {
  state_->open(device)->plan_cache.compile(problems, policy_);
}

bool Engine::defers(const Problem& problem, Device device) {
  return state_->open(device)->plan_cache.defers(problem, *policy_);
}

Support Engine::supports(const Problem& problem, Device device, std::string_view algorithm) {
  return state_->open(device)->plan_cache.planner().supports(problem, algorithm);
}

Statistics Engine::statistics() const {
  Statistics totals = state_->devices().engine_context->telemetry.totals();
  for (const auto& device : state_->opened()) {
    const Workspace::Usage usage = device->workspace.usage();
    totals.workspace_bytes += usage.held;
    totals.peak_workspace_bytes += usage.peak;
    totals.pending += device->plan_cache.pending().size();
    totals.computing_seconds += device->clock.seconds();
  }
  return totals;
}

void Engine::reset() {
  if (callback_depth() > 0) throw Error("a callback or a signal handler cannot reset the engine");
  for (const auto& device : state_->opened()) device->reset();
}

std::vector<DeviceInfo> Engine::devices() {
  std::vector<DeviceInfo> devices{state_->open(Device::cpu())->backend->info()};
  const cuda::Census census = cuda::find_devices();
  if (census.devices.empty()) devices.front().details.emplace_back("no gpu", census.reason);
  devices.insert(devices.end(), census.devices.begin(), census.devices.end());
  return devices;
}

Buffer Engine::allocate(std::size_t bytes, Device device) {
  auto state = state_->open(device);
  Memory memory(*state->backend, bytes);
  return Buffer(share_in_process(
      std::make_unique<Buffer::State>(Buffer::State{std::move(state), std::move(memory)})));
}

}  // namespace faltung
