// Loads and stores of 2 to 16 bytes. They are written out, since the compiler splits a struct's
// accesses into scalars and does not always join them again.
#pragma once

namespace faltung::cuda {

template <class Word, int Count>
struct alignas(sizeof(Word) * Count) Words {
  Word at[Count];
};

/// Two bytes lie in the low half of a word.
template <int Bytes>
using Bits = Words<unsigned, (Bytes + 3) / 4>;

__forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// The compiler cannot turn a chain of these back into products.
template <class Element>
__forceinline__ Element* advanced(Element* pointer, int stride, int steps = 1) {
  asm("mad.wide.s32 %0, %1, %2, %0;"
      : "+l"(pointer)
      : "r"(stride), "r"(steps * int{sizeof(Element)}));
  return pointer;
}

#define FALTUNG_IF(operand, instruction) \
  "{ .reg .pred p; setp.ne.u32 p, " operand ", 0; @p " instruction "; }"

/// Zeros, and no access, unless `present`. The compiler may merge, move and drop these loads, so no
/// thread of this kernel may have written the bytes.
template <int Bytes>
__forceinline__ Bits<Bytes> load_global(const void* from, bool present = true) {
  Bits<Bytes> bits{};
  unsigned* to = bits.at;
  const unsigned flag = present ? 1 : 0;
  if constexpr (Bytes == 2) {
    asm(FALTUNG_IF("%2", "ld.global.u16 %0, [%1]") : "+r"(to[0]) : "l"(from), "r"(flag));
  } else if constexpr (Bytes == 4) {
    asm(FALTUNG_IF("%2", "ld.global.u32 %0, [%1]") : "+r"(to[0]) : "l"(from), "r"(flag));
  } else if constexpr (Bytes == 8) {
    asm(FALTUNG_IF("%3", "ld.global.v2.u32 {%0, %1}, [%2]")
        : "+r"(to[0]), "+r"(to[1])
        : "l"(from), "r"(flag));
  } else {
    static_assert(Bytes == 16);
    asm(FALTUNG_IF("%5", "ld.global.v4.u32 {%0, %1, %2, %3}, [%4]")
        : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
        : "l"(from), "r"(flag));
  }
  return bits;
}

template <int Bytes>
__forceinline__ void store_global(void* to, const Bits<Bytes>& bits, bool present = true) {
  const unsigned* from = bits.at;
  const unsigned flag = present ? 1 : 0;
  if constexpr (Bytes == 2) {
    asm volatile(FALTUNG_IF("%1", "st.global.u16 [%0], %2")::"l"(to), "r"(flag), "r"(from[0]));
  } else if constexpr (Bytes == 4) {
    asm volatile(FALTUNG_IF("%1", "st.global.u32 [%0], %2")::"l"(to), "r"(flag), "r"(from[0]));
  } else if constexpr (Bytes == 8) {
    asm volatile(FALTUNG_IF("%1", "st.global.v2.u32 [%0], {%2, %3}")::"l"(to), "r"(flag),
                 "r"(from[0]), "r"(from[1]));
  } else {
    static_assert(Bytes == 16);
    asm volatile(FALTUNG_IF("%1", "st.global.v4.u32 [%0], {%2, %3, %4, %5}")::"l"(to), "r"(flag),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]));
  }
}

template <int Bytes>
__forceinline__ Bits<Bytes> load_shared(const void* address) {
  Bits<Bytes> bits;
  unsigned* to = bits.at;
  const unsigned from = shared_address(address);
  if constexpr (Bytes == 2) {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(to[0]) : "r"(from));
  } else if constexpr (Bytes == 4) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(to[0]) : "r"(from));
  } else if constexpr (Bytes == 8) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(from));
  } else {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
  }
  return bits;
}

template <int Bytes>
__forceinline__ void store_shared(void* address, const Bits<Bytes>& bits) {
  const unsigned* from = bits.at;
  const unsigned to = shared_address(address);
  if constexpr (Bytes == 2) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(to), "r"(from[0]));
  } else if constexpr (Bytes == 4) {
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(to), "r"(from[0]));
  } else if constexpr (Bytes == 8) {
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(to), "r"(from[0]), "r"(from[1]));
  } else {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(from[0]), "r"(from[1]),
                 "r"(from[2]), "r"(from[3]));
  }
}

/// Starts a copy from global to shared memory, which writes zeros unless `present`.
/// `UsesL1` is for copies that share a sector but are no neighbours in shared memory. Past the L1
/// cache, each would fetch it for itself.
template <int Bytes, bool UsesL1 = false>
__forceinline__ void start_copy(void* to, const void* from, bool present) {
  const int bytes = present ? Bytes : 0;
  if constexpr (Bytes == 16 && !UsesL1) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(Bytes), "r"(bytes));
  }
}

__forceinline__ void finish_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Waits for the copies of the whole block, and for its other writes.
__forceinline__ void finish_copies() {
  finish_own_copies();
  __syncthreads();
}

/// Asks the L2 cache for whole units of 16 bytes.
__forceinline__ void prefetch([[maybe_unused]] const void* from, [[maybe_unused]] unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

__forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Lets the plan's next kernel start while this one runs, if it was launched for that.
__forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits, and is then true. No load can move out of a branch on it.
__forceinline__ bool previous_kernel_has_ended() {
  unsigned has_ended = 1;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : "+r"(has_ended)::"memory");
#endif
  return has_ended != 0;
}

/// Waits for the plan's previous kernel. Loads through the result cannot move ahead of the wait.
template <class Element>
__forceinline__ const Element* once_written(const void* data) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : "+l"(data)::"memory");
#endif
  return static_cast<const Element*>(data);
}

/// The same for a kernel in the middle of a plan, whose next one may then start.
template <class Element>
__forceinline__ const Element* in_turn(const void* data) {
  const auto* written = once_written<Element>(data);
  admit_next_kernel();
  return written;
}

/// The block's dynamic shared memory.
template <class Element>
__forceinline__ Element* shared_memory() {
  extern __shared__ Bits<16> dynamic_memory[];
  return reinterpret_cast<Element*>(dynamic_memory);
}

}  // namespace faltung::cuda
