// Whose turn it is with each of a ring of buffers, between teams that load and teams that multiply.
#pragma once

#include "cuda/kernels/team.cuh"

namespace faltung::cuda {

/// In shared memory. A round ends when all its threads have arrived.
class Barrier {
 public:
  __forceinline__ void expect(int threads) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&state_)), "r"(threads)
                 : "memory");
  }

  __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&state_)) : "memory");
  }

  /// The round also waits for this many bytes from the copy engine. It comes before this thread's
  /// arrival.
  __forceinline__ void expect_bytes(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(&state_)),
                 "r"(bytes)
                 : "memory");
  }

  /// Arrives once this thread's copies are complete, and does not wait for that.
  __forceinline__ void arrive_with_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&state_))
                 : "memory");
  }

  /// For the last round of this parity. A new barrier has just ended an odd one.
  __forceinline__ void wait(unsigned parity) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; "
        "}" ::"r"(shared_address(&state_)),
        "r"(parity)
        : "memory");
  }

 private:
  unsigned long state_;
};

/// One thread's place in the ring. The barriers take the first barrier_bytes of shared memory.
template <int Buffers>
class Ring {
  static_assert(2 * Buffers * sizeof(Barrier) <= barrier_bytes);

 public:
  /// The block has to synchronise after this.
  static __forceinline__ void begin(int loaders, int teams) {
    if (threadIdx.x >= Buffers) return;
    full(threadIdx.x).expect(loaders * team_threads);
    empty(threadIdx.x).expect(teams * team_threads);
  }

  /// Each gives the number of the buffer.
  __forceinline__ unsigned await_empty() const {
    empty(slot_).wait(parity_ ^ 1U);
    return slot_;
  }
  __forceinline__ unsigned await_full() const {
    full(slot_).wait(parity_);
    return slot_;
  }

  /// That of the buffer which this thread is filling.
  __forceinline__ Barrier& filling() const { return full(slot_); }

  /// Each moves on to the next buffer.
  __forceinline__ void mark_full() { full(advance()).arrive(); }
  __forceinline__ void mark_full_once_copied() { full(advance()).arrive_with_copies(); }
  __forceinline__ void mark_empty() { empty(advance()).arrive(); }

 private:
  static __forceinline__ Barrier& full(unsigned slot) { return shared_memory<Barrier>()[slot]; }
  static __forceinline__ Barrier& empty(unsigned slot) { return full(Buffers + slot); }

  __forceinline__ unsigned advance() {
    const unsigned last = slot_;
    if (++slot_ == Buffers) {
      slot_ = 0;
      parity_ ^= 1U;
    }
    return last;
  }

  unsigned slot_ = 0;
  unsigned parity_ = 0;
};

}  // namespace faltung::cuda
