// A circular queue of buffers in shared memory, between producer and consumer warpgroups.
#pragma once

#include "cuda/device/warpgroup.cuh"

namespace faltung::cuda {

/// In shared memory. A round ends when all its threads have arrived.
class MBarrier {
 public:
  __forceinline__ void expect(int threads) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&state_)), "r"(threads)
                 : "memory");
  }

  __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&state_)) : "memory");
  }

  /// The round also waits for this many bytes from TMA. It comes before this thread's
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

/// One thread's place in the pipeline. The barriers take the first barrier_bytes of shared memory.
template <int Buffers>
class Pipeline {
  static_assert(2 * Buffers * sizeof(MBarrier) <= barrier_bytes);

 public:
  /// The block has to synchronise after this.
  static __forceinline__ void begin(int producers, int warpgroups) {
    begin_with_threads(producers * warpgroup_threads, warpgroups * warpgroup_threads);
  }

  /// For as many as commit and release each buffer.
  static __forceinline__ void begin_with_threads(int producers, int consumers) {
    if (threadIdx.x >= Buffers) return;
    full(threadIdx.x).expect(producers);
    empty(threadIdx.x).expect(consumers);
  }

  /// Each gives the number of the buffer.
  __forceinline__ unsigned producer_acquire() const {
    empty(slot_).wait(parity_ ^ 1U);
    return slot_;
  }
  __forceinline__ unsigned consumer_wait() const {
    full(slot_).wait(parity_);
    return slot_;
  }

  /// That of the buffer which this thread is filling.
  __forceinline__ MBarrier& filling() const { return full(slot_); }

  /// Each moves on to the next buffer.
  __forceinline__ void producer_commit() { full(advance()).arrive(); }
  __forceinline__ void producer_commit_once_copied() { full(advance()).arrive_with_copies(); }
  __forceinline__ void consumer_release() { empty(advance()).arrive(); }
  __forceinline__ void skip() { advance(); }

 private:
  static __forceinline__ MBarrier& full(unsigned slot) { return shared_memory<MBarrier>()[slot]; }
  static __forceinline__ MBarrier& empty(unsigned slot) { return full(Buffers + slot); }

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
