// The engine's devices and plans. Its one-call convolutions are in calls.cpp.
#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "engine/engine_state.hpp"
#include "problem/checked.hpp"

namespace faltung {

const std::shared_ptr<DeviceState>& Engine::State::open(Device device) {
  const std::scoped_lock lock(mutex);
  for (const auto& state : devices) {
    if (state->backend->device() == device) return state;
  }
  if (device.kind == Device::Kind::cuda) {
    auto [backend, registry] = cuda::open_device(device.index, commons->archive);
    return devices.emplace_back(
        DeviceState::open(commons, std::move(backend), std::move(registry)));
  }
  if (device != Device::cpu()) reject("the CPU has index {}, expected 0", device.index);
  return devices.emplace_back(
      DeviceState::open(commons, cpu::make_backend(), cpu::make_registry()));
}

std::vector<std::shared_ptr<DeviceState>> Engine::State::opened() {
  const std::scoped_lock lock(mutex);
  return {devices.begin(), devices.end()};
}

Engine::Engine() : Engine(Settings()) {}

Engine::Engine(const Settings& settings)
    : state_(std::make_shared<State>(settings)),
      policy_(overlay(state_->commons->settings.selection)) {}

Engine Engine::with(const Selection& selection) const {
  Engine engine = *this;
  engine.policy_ = overlay(selection, *policy_);
  return engine;
}

Plan Engine::plan(const Problem& problem, Device device) {
  auto state = state_->open(device);
  ChoicePtr choice = state->chooser.for_plan(problem, policy_, {});
  return Plan(Plan::State{std::move(state), problem, std::move(choice)});
}

Plan Engine::plan(const Problem& problem, Device device, Stream stream) {
  auto state = state_->open(device);
  const Occasion occasion{stream, state->backend->capture_on(stream).has_value()};
  ChoicePtr choice = state->chooser.for_plan(problem, policy_, occasion);
  return Plan(Plan::State{std::move(state), problem, std::move(choice)});
}

Plan Engine::plan(const Problem& problem, Device device, const Candidate& candidate) {
  auto state = state_->open(device);
  ChoicePtr choice = state->chooser.for_candidate(problem, *policy_, candidate);
  return Plan(Plan::State{std::move(state), problem, std::move(choice)});
}

std::vector<Candidate> Engine::find(const Problem& problem, Device device) {
  return state_->open(device)->chooser.list(problem, policy_);
}

void Engine::compile(const std::vector<Problem>& problems, Device device) {
  state_->open(device)->chooser.compile(problems, policy_);
}

Support Engine::supports(const Problem& problem, Device device, std::string_view algorithm) {
  return state_->open(device)->chooser.with_planner(
      [&](const Planner& planner) { return planner.supports(problem, algorithm); });
}

Statistics Engine::statistics() const {
  Statistics totals = state_->commons->telemetry.totals();
  for (const auto& device : state_->opened()) {
    const Workspace::Usage usage = device->workspace.usage();
    totals.workspace_bytes += usage.held;
    totals.peak_workspace_bytes += usage.peak;
    totals.computing_seconds += device->clock.seconds();
  }
  return totals;
}

void Engine::reset() {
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
  return Buffer(
      std::make_shared<Buffer::State>(Buffer::State{std::move(state), std::move(memory)}));
}

}  // namespace faltung
