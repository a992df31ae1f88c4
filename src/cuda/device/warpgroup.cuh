// Hopper's instructions for warpgroups that have different roles in one block.
#pragma once

#include "cuda/device/warp.cuh"
#include "cuda/device/warpgroup.hpp"

namespace faltung::cuda {

/// The shuffle shows the compiler that all lanes agree.
__forceinline__ int warpgroup_number() {
  return __shfl_sync(0xffffffffU, static_cast<int>(threadIdx.x / warpgroup_threads), 0);
}

__forceinline__ void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(warpgroup_threads) : "memory");
}

/// For all the warpgroups that multiply, in a kernel that does not use sync_warpgroup().
template <int Warpgroups>
__forceinline__ void sync_warpgroups() {
  asm volatile("bar.sync 1, %0;" ::"n"(Warpgroups * warpgroup_threads) : "memory");
}

/// Each leaves a thread with `Count`.
template <int Count>
__forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

/// wgmma instructions see this thread's writes to shared memory only after this.
__forceinline__ void publish_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Unlike load_global(), this stays where it is written, which may be long before the use.
__forceinline__ Bits<16> load_ahead(const void* from) {
  Bits<16> bits;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.at[0]), "=r"(bits.at[1]), "=r"(bits.at[2]), "=r"(bits.at[3])
               : "l"(from));
  return bits;
}

/// Stores two matrices, transposed. Lanes name rows as for load_matrices().
__forceinline__ void store_matrices(void* row, const Bits<8>& words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(shared_address(row)),
      "r"(words.at[0]), "r"(words.at[1]));
}

/// Stores four.
template <bool IsTransposed>
__forceinline__ void store_matrices(void* row, const Bits<16>& words) {
#define FALTUNG_STORE(suffix)                                                    \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix                            \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), \
               "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]))
  if constexpr (IsTransposed) {
    FALTUNG_STORE(".trans");
  } else {
    FALTUNG_STORE("");
  }
}

}  // namespace faltung::cuda
