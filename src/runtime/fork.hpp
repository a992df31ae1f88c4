// A forked child has its parent's memory but only one of its threads. The others may have held
// locks or left work half done, so a child neither uses nor frees its parent's mutable state.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace faltung {

/// Differs between a process and each of its ancestors.
std::uint64_t fork_generation() noexcept;

/// A value that each process makes for itself on first use. Safe to share between threads, several
/// of which may make one at once: all but one are dropped.
template <class Value>
class PerProcess {
 public:
  PerProcess() = default;
  PerProcess(const PerProcess&) = delete;
  PerProcess& operator=(const PerProcess&) = delete;
  ~PerProcess() {
    if (const Slot* slot = slot_.load(); is_own(slot)) delete slot;
  }

  template <class Make>
  Value& get(const Make& make) {
    Slot* known = slot_.load(std::memory_order_acquire);
    if (is_own(known)) return known->value;
    std::unique_ptr<Slot> made(new Slot{make()});
    return slot_.compare_exchange_strong(known, made.get()) ? made.release()->value : known->value;
  }

  Value& get() {
    return get([] { return Value(); });
  }

 private:
  struct Slot {
    Value value;
    std::uint64_t generation = fork_generation();
  };

  static bool is_own(const Slot* slot) {
    return slot != nullptr && slot->generation == fork_generation();
  }

  std::atomic<Slot*> slot_ = nullptr;
};

/// Only this process will destroy the value.
template <class Value>
std::shared_ptr<Value> share_in_process(std::unique_ptr<Value> value) {
  return {value.release(), [generation = fork_generation()](const Value* owned) {
            if (generation == fork_generation()) delete owned;
          }};
}

}  // namespace faltung
