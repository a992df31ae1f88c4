// Plan and Buffer: the handles that an engine gives out.
#include "engine/device_state.hpp"
#include "problem/checked.hpp"
#include "problem/validation.hpp"

namespace faltung {
namespace {

void check_host(const void* host, std::size_t bytes) {
  if (host == nullptr && bytes > 0) reject("the host address is null, expected {} bytes", bytes);
}

}  // namespace

Plan::Plan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

const Problem& Plan::problem() const { return state_->problem; }

const Candidate& Plan::candidate() const { return state_->candidate; }

void Plan::run(const Tensors& tensors, Stream stream) const {
  check_tensors(state_->problem, tensors);
  state_->device->run(*state_->executable, tensors, stream);
}

double Plan::benchmark() const {
  return state_->device->planner.benchmark(state_->problem, *state_->executable);
}

Verdict Plan::verify(std::uint64_t seed) const {
  return state_->device->planner.verify(state_->problem, *state_->executable, seed);
}

Buffer::Buffer(std::shared_ptr<State> state) : state_(std::move(state)) {}

void* Buffer::data() const { return state_->memory.data(); }

std::size_t Buffer::size() const { return state_->memory.size(); }

void Buffer::upload(const void* host) {
  check_host(host, size());
  state_->device->backend->upload(data(), host, size());
}

void Buffer::download(void* host) const {
  check_host(host, size());
  state_->device->backend->download(host, data(), size());
}

}  // namespace faltung
