#include "cuda/runtime/stream_hold.hpp"

#include <atomic>
#include <chrono>
#include <thread>
#include <tuple>

namespace faltung::cuda {

struct StreamHold::State {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds longest{10};

  std::atomic<bool> is_released = false;
  std::atomic<Clock::time_point> end;
};

StreamHold::StreamHold(Stream stream) : state_(std::make_shared<State>()) {
  auto shared = std::make_unique<std::shared_ptr<State>>(state_);
  check(driver().cuLaunchHostFunc(native(stream), wait, shared.get()), "hold a stream");
  std::ignore = shared.release();
}

void StreamHold::release() { state_->is_released = true; }

double StreamHold::seconds_since_end() const {
  return std::chrono::duration<double>(State::Clock::now() - state_->end.load()).count();
}

// Queueing takes less time than waking a thread does on a busy machine.
void StreamHold::wait(void* shared) {
  const std::unique_ptr<std::shared_ptr<State>> owner(static_cast<std::shared_ptr<State>*>(shared));
  State& state = **owner;
  const auto deadline = State::Clock::now() + State::longest;
  while (!state.is_released && State::Clock::now() < deadline) std::this_thread::yield();
  state.end = State::Clock::now();
}

}  // namespace faltung::cuda
