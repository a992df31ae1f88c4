// Plan and Buffer: the handles that an engine gives out.
#include <bit>

#include "engine/plan_state.hpp"
#include "problem/checked.hpp"
#include "problem/names.hpp"
#include "problem/operands.hpp"
#include "problem/overlap.hpp"
#include "problem/validation.hpp"
#include "runtime/threads.hpp"

namespace faltung {
namespace {

void check_host(const void* host, std::size_t bytes) {
  if (host == nullptr && bytes > 0) reject("the host address is null, expected {} bytes", bytes);
}

void check_workspace(const Problem& problem, const Tensors& tensors, const void* workspace,
                     std::size_t given, std::size_t needed) {
  if (needed == 0) return;
  if (workspace == nullptr || given < needed) {
    reject("the workspace has {} bytes, expected at least {}", workspace == nullptr ? 0 : given,
           needed);
  }
  if (const auto bits = reinterpret_cast<std::uintptr_t>(workspace);
      bits % Heap::allocation_alignment != 0) {
    reject("the workspace is aligned to {} bytes, expected {}",
           std::uintptr_t{1} << std::countr_zero(bits), Heap::allocation_alignment);
  }
  const TensorDesc used = TensorDesc::packed(
      problem.dtype(), static_cast<std::int64_t>(ceil_div(needed, size_of(problem.dtype()))));
  for (const OperandEntry& entry : problem.operands()) {
    const void* address = tensors.address_of(entry);
    if (address != nullptr && overlap(workspace, used, address, entry.desc)) {
      reject("the workspace overlaps {}, expected separate memory",
             name_in(problem.pass(), entry.operand));
    }
  }
  if (tensors.residual != nullptr && overlap(workspace, used, tensors.residual, problem.output()))
    reject("the workspace overlaps the residual, expected separate memory");
}

}  // namespace

Plan::Plan(State state) : state_(share_in_process(std::make_unique<State>(std::move(state)))) {}

const Problem& Plan::problem() const { return state_->problem; }

const Candidate& Plan::candidate() const { return state_->choice->candidate; }

const std::optional<Candidate>& Plan::rival() const { return state_->choice->rival; }

bool Plan::is_pending() const { return state_->choice->is_pending; }

void Plan::run(const Tensors& tensors, Stream stream) const {
  check_tensors(problem(), tensors, state_->with_own_filter != nullptr);
  DeviceState& device = *DeviceState::for_caller(state_->device);
  device.check_reach(problem(), tensors, stream);
  device.run(problem(), *state_->running(device), tensors, stream);
}

void Plan::run_in(void* workspace, std::size_t workspace_bytes, const Tensors& tensors,
                  Stream stream) const {
  check_tensors(problem(), tensors, state_->with_own_filter != nullptr);
  DeviceState& device = *DeviceState::for_caller(state_->device);
  ChoicePtr running = state_->running(device);
  // More threads need more workspace than candidate() has asked for.
  if (running->candidate.workspace_bytes > workspace_bytes)
    running = state_->with_own_filter ? state_->with_own_filter : state_->choice;
  const std::size_t needed = running->candidate.workspace_bytes;
  check_workspace(problem(), tensors, workspace, workspace_bytes, needed);
  device.check_reach(problem(), tensors, stream);
  if (needed > 0) device.check_reach("the workspace", workspace, stream);
  device.run_in(workspace, problem(), *running, tensors, stream);
}

Plan Plan::with_filter(const void* w, Stream stream) const {
  if (!reads(problem(), Operand::w)) {
    reject("the pass is {}, expected one that reads the filter", to_string(problem().pass()));
  }
  check_address("w", w, problem().w());
  State state{DeviceState::for_caller(state_->device), problem(), state_->choice};
  DeviceState& device = *state.device;
  if (problem().w().element_count() > 0) device.check_reach("w", w, stream);
  if (device.backend->capture_on(stream)) {
    reject("the stream is capturing a graph, expected the filter to be prepared before that");
  }
  if (state.choice->is_named) state.threads = state_->threads;
  state.choice = device.plan_cache.for_prepared_filter(state.choice, problem(), stream);
  state.with_own_filter = device.with_filter(problem(), *state.choice, w, stream);
  if (device.backend->device() == Device::cpu() && state.threads < usable_cores())
    state.plain_filter = std::make_shared<FilterCopy>(*device.backend, problem().w(), w, stream);
  return Plan(std::move(state));
}

double Plan::benchmark() const {
  return DeviceState::for_caller(state_->device)
      ->plan_cache.planner()
      .benchmark(problem(), *state_->choice->plan);
}

Verdict Plan::verify(std::uint64_t seed) const {
  return DeviceState::for_caller(state_->device)
      ->plan_cache.planner()
      .verify(problem(), *state_->choice->plan, seed);
}

Buffer::Buffer(std::shared_ptr<State> state) : state_(std::move(state)) {}

void* Buffer::data() const { return state_->memory.data(); }

std::size_t Buffer::size() const { return state_->memory.size(); }

void Buffer::upload(const void* host) {
  check_host(host, size());
  state_->device->backend->copy(data(), host, size(), {});
}

void Buffer::download(void* host) const {
  check_host(host, size());
  state_->device->backend->copy(host, data(), size(), {});
}

}  // namespace faltung
