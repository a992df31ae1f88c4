// How SIMD kernels are told where their data lies. They work on offsets alone, so one kernel serves
// every layout, and the code that plans the offsets is compiled once for all types and targets.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "problem/geometry.hpp"

namespace faltung::cpu {

/// An address that advances by elements of a type that is known only at run time.
struct Pointer {
  std::byte* address = nullptr;
  Index element_bytes = 0;

  Pointer operator+(Index elements) const {
    return {address + elements * element_bytes, element_bytes};
  }
  template <class Element>
  Element* as() const {
    return reinterpret_cast<Element*>(address);
  }

  // These two are for floats and doubles.
  double read(Index at) const {
    return element_bytes == sizeof(double) ? as<double>()[at] : as<float>()[at];
  }
  void write(Index at, double value) const {
    if (element_bytes == sizeof(double)) {
      as<double>()[at] = value;
    } else {
      as<float>()[at] = static_cast<float>(value);
    }
  }
};

/// Consecutive indices.
struct Range {
  Index first = 0;
  Index count = 0;
};

/// A loop over two arrays at once, with the stride of each in elements.
struct Loop {
  Index count = 1;
  Index from = 0;
  Index to = 0;
};

/// Three nested loops, the outermost first.
using Slab = std::array<Loop, 3>;

/// One turn of some nested loops.
struct Offsets {
  Index from;
  Index to;
};

/// The most additions in a row. Equal terms all round one way, so that the error of a sum can grow
/// with its length, and in f32 two such chains use up the bound.
inline constexpr Index most_chain = 256;

inline constexpr Index line_bytes = 64;

/// What later work will read, to ask the cache for. It may end outside its tensor.
struct NextBytes {
  std::uintptr_t address = 0;
  Index count = 0;
};

/// Memory that a kernel asks the cache for, a little at each of its steps. A burst would stall it.
struct Lookahead {
  void advance() {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may run past the end of an array.
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
  }

  std::uintptr_t address = 0;
  std::uintptr_t step = 0;
};

/// Also takes the line from the caches of other cores, which a store would have to wait for.
inline void prefetch_to_write(const void* address) {
#ifdef __x86_64__
  // The builtin gives this only under a flag. Processors without it do nothing.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

/// An odd number of cache lines, so that the rows of a block spread over all sets of the cache.
constexpr Index pitch_bytes(Index row_bytes) {
  return ((row_bytes + line_bytes - 1) / line_bytes | 1) * line_bytes;
}

}  // namespace faltung::cpu
