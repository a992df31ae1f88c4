#include "runtime/background.hpp"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <mutex>

#include "faltung/error.hpp"
#include "runtime/fork.hpp"
#include "runtime/threads.hpp"

namespace faltung {
namespace {

// NVRTC parses under a global lock, which more threads would only wait for.
constexpr int most_background_cores = 12;
// One parses, and one is ready to follow.
constexpr int parser_places = 2;
constexpr int niceness = 10;

thread_local const std::stop_token* own_stop = nullptr;

struct Background {
  std::mutex cores_mutex;
  std::condition_variable_any core_returned;
  int idle_cores = background_cores();
  int idle_parser_places = parser_places;
  std::mutex exit_mutex;
  std::list<std::function<void()>> exit_calls;
};

Background& background() {
  // Never freed, since an engine with static lifetime needs it to the very end.
  static auto* const state = new PerProcess<Background>();
  return state->get();
}

// Under the lock.
std::shared_ptr<void> lease_one(Background& state, int Background::* idle) {
  --(state.*idle);
  return {&state, [idle](Background* owner) {
            const std::scoped_lock lock(owner->cores_mutex);
            ++(owner->*idle);
            owner->core_returned.notify_all();
          }};
}

std::shared_ptr<void> wait_for_one(int Background::* idle, const std::stop_token& stop) {
  Background& state = background();
  std::unique_lock lock(state.cores_mutex);
  if (!state.core_returned.wait(lock, stop, [&] { return state.*idle > 0; }))
    throw Interrupted("tuning has ended");
  return lease_one(state, idle);
}

pid_t own_thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

void make_exit_calls() {
  const std::scoped_lock lock(background().exit_mutex);
  for (const auto& end : background().exit_calls) end();
}

// NVRTC makes static objects while it compiles, which an exit destroys before it gets to an earlier
// atexit function. The exiting thread's own objects go before all of those.
bool watch_main_thread() {
  struct Watch {
    ~Watch() { make_exit_calls(); }
  };
  if (own_thread_id() != getpid()) return false;
  thread_local const Watch watch;
  return true;
}

[[maybe_unused]] const bool watches_from_the_start = watch_main_thread();

}  // namespace

BackgroundScope::BackgroundScope(std::stop_token stop) : stop_(std::move(stop)) {
  own_stop = &stop_;
}

BackgroundScope::~BackgroundScope() { own_stop = nullptr; }

const std::stop_token* background_stop() noexcept { return own_stop; }

void stop_background_if_asked() {
  if (own_stop != nullptr && own_stop->stop_requested()) throw Interrupted("tuning has ended");
}

void lower_own_priority() {
  const auto thread = static_cast<id_t>(own_thread_id());
  setpriority(PRIO_PROCESS, thread, std::max(niceness, getpriority(PRIO_PROCESS, thread)));
}

int background_cores() { return std::clamp(usable_cores() * 3 / 4, 1, most_background_cores); }

CoreLease wait_for_core(const std::stop_token& stop) {
  return wait_for_one(&Background::idle_cores, stop);
}

std::shared_ptr<void> wait_for_parser(const std::stop_token& stop) {
  std::shared_ptr<void> place = wait_for_one(&Background::idle_parser_places, stop);
  if (stop.stop_requested()) throw Interrupted("tuning has ended");
  return place;
}

CoreLease take_idle_core() {
  Background& state = background();
  const std::scoped_lock lock(state.cores_mutex);
  return state.idle_cores > 0 ? lease_one(state, &Background::idle_cores) : nullptr;
}

std::shared_ptr<void> call_on_exit(std::function<void()> end) {
  watch_main_thread();
  [[maybe_unused]] static const int serves_other_threads = std::atexit(make_exit_calls);
  Background& state = background();
  const std::scoped_lock lock(state.exit_mutex);
  const auto place = state.exit_calls.insert(state.exit_calls.end(), std::move(end));
  return {&state, [place](Background* owner) {
            const std::scoped_lock erasing(owner->exit_mutex);
            owner->exit_calls.erase(place);
          }};
}

}  // namespace faltung
