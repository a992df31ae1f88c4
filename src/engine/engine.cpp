// The engine's devices and plans. Its one-call convolutions are in calls.cpp.
#include <algorithm>

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "engine/engine_state.hpp"
#include "problem/checked.hpp"

namespace faltung {

std::shared_ptr<DeviceState> Engine::State::open(Device device) {
  const std::scoped_lock lock(mutex);
  for (const auto& [known, state] : devices) {
    if (known == device) return state;
  }
  std::shared_ptr<DeviceState> state;
  if (device.kind == Device::Kind::cuda) {
    auto [backend, registry] = cuda::open_device(device.index);
    state = std::make_shared<DeviceState>(std::move(backend), std::move(registry));
  } else if (device == Device::cpu()) {
    state = std::make_shared<DeviceState>(cpu::make_backend(), cpu::make_registry());
  } else {
    reject("the CPU has index {}, expected 0", device.index);
  }
  devices.emplace_back(device, state);
  return state;
}

Engine::Engine() : state_(std::make_shared<State>()) {}

Plan Engine::plan(const Problem& problem, Device device) {
  auto state = state_->open(device);
  const auto ranking = state->planner.rank(problem);
  return Plan(std::make_shared<const Plan::State>(
      Plan::State{std::move(state), problem, ranking->entries.front().candidate, ranking->winner}));
}

Plan Engine::plan(const Problem& problem, Device device, const Candidate& candidate) {
  auto state = state_->open(device);
  const auto ranking = state->planner.rank(problem);
  const auto entry = std::ranges::find_if(ranking->entries, [&](const Entry& known) {
    return known.candidate.algorithm == candidate.algorithm &&
           known.candidate.config == candidate.config;
  });
  if (entry == ranking->entries.end() || !entry->candidate.seconds) {
    reject("got candidate {} {} ({}), expected one that find() timed", candidate.algorithm,
           candidate.config, entry == ranking->entries.end() ? "unknown" : entry->candidate.reason);
  }
  ExecutablePtr executable = entry == ranking->entries.begin()
                                 ? ranking->winner
                                 : entry->algorithm->plan(problem, entry->config, entry->parts);
  return Plan(std::make_shared<const Plan::State>(
      Plan::State{std::move(state), problem, entry->candidate, std::move(executable)}));
}

std::vector<Candidate> Engine::find(const Problem& problem, Device device) {
  const auto ranking = state_->open(device)->planner.rank(problem);
  std::vector<Candidate> candidates;
  candidates.reserve(ranking->entries.size());
  for (const Entry& entry : ranking->entries) candidates.push_back(entry.candidate);
  return candidates;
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
