// wgmma, Hopper's matrix product for a whole warpgroup. It is asynchronous, with a in registers
// and b in shared memory.
#pragma once

#include "cuda/device/element.cuh"

namespace faltung::cuda {

/// A warp's 16 rows of the sums, laid out as for multiply(). Columns that no product names take no
/// registers.
template <int MostColumns>
struct SumsOfUpTo {
  float at[MostColumns / 8][4] = {};
};

using WgmmaSums = SumsOfUpTo<256>;
/// The compiler keeps no object of 8 KiB in registers, however little of it is used.
using NarrowSums = SumsOfUpTo<128>;

/// An operand of squares: 8 rows of 16 bytes, without gaps. A square may start at any row.
class Squares {
 public:
  /// The steps between squares are in bytes.
  __forceinline__ Squares(const void* first, unsigned summed_step, unsigned column_step)
      : low_(shared_address(first) / 16 | summed_step / 16 << 16U), high_(column_step / 16) {}

  __forceinline__ unsigned long descriptor_at(unsigned bytes, unsigned eights) const {
    return static_cast<unsigned long>(high_) << 32U | (low_ + bytes / 16 + eights * high_);
  }

 private:
  unsigned low_;
  unsigned high_;
};

/// Of an operand in rows of 128 bytes, whose chunks are swizzled by their row. If those rows run
/// along the columns, every 64 columns lie `panel_bytes` apart.
__forceinline__ unsigned long swizzled_descriptor(const void* first, unsigned panel_bytes) {
  constexpr unsigned long eight_rows = 8 * 128 / 16;
  return 1UL << 62U | eight_rows << 32U | (shared_address(first) / 16 + (panel_bytes / 16 << 16U));
}

/// Comes between any write to a product's registers and the product.
__forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Closes a batch of products, and waits until only the last `Running` batches run.
template <int Running>
__forceinline__ void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(Running)
               : "memory");
}

/// For all batches, which must be closed.
__forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

/// Keeps the compiler from moving the sums' other uses past this point, in among the products.
template <int Columns>
__forceinline__ void pin(auto& sums) {
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) asm volatile("" : "+f"(sums.at[i / 4][i % 4])::"memory");
}

// The instruction names each of its sums, so every width needs its own text.
#define FALTUNG_SUMS_1(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define FALTUNG_SUMS_4(i) \
  FALTUNG_SUMS_1(i), FALTUNG_SUMS_1((i) + 1), FALTUNG_SUMS_1((i) + 2), FALTUNG_SUMS_1((i) + 3)
#define FALTUNG_WGMMA(shape, sums, tail)                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" shape " {" sums                           \
               "}, {%64, %65, %66, %67}, %68, 1, 1, 1" tail ";"                              \
               : FALTUNG_SUMS_4(0), FALTUNG_SUMS_4(4), FALTUNG_SUMS_4(8), FALTUNG_SUMS_4(12) \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b),             \
                 "n"(int{IsTurned}))
#define FALTUNG_WIDTH(n, s)                                                                      \
  if constexpr (Columns == (n)) {                                                                \
    if constexpr (is_same<Element, float>) FALTUNG_WGMMA(#n "k8.f32.tf32.tf32", s, "");          \
    if constexpr (is_same<Element, Float16>) FALTUNG_WGMMA(#n "k16.f32.f16.f16", s, ", %69");    \
    if constexpr (is_same<Element, BFloat16>) FALTUNG_WGMMA(#n "k16.f32.bf16.bf16", s, ", %69"); \
  }
#define FALTUNG_FROM_8(s) FALTUNG_WIDTH(8, s) FALTUNG_FROM_16(s ", %4, %5, %6, %7")
#define FALTUNG_FROM_16(s) FALTUNG_WIDTH(16, s) FALTUNG_FROM_24(s ", %8, %9, %10, %11")
#define FALTUNG_FROM_24(s) FALTUNG_WIDTH(24, s) FALTUNG_FROM_32(s ", %12, %13, %14, %15")
#define FALTUNG_FROM_32(s) FALTUNG_WIDTH(32, s) FALTUNG_FROM_40(s ", %16, %17, %18, %19")
#define FALTUNG_FROM_40(s) FALTUNG_WIDTH(40, s) FALTUNG_FROM_48(s ", %20, %21, %22, %23")
#define FALTUNG_FROM_48(s) FALTUNG_WIDTH(48, s) FALTUNG_FROM_56(s ", %24, %25, %26, %27")
#define FALTUNG_FROM_56(s) FALTUNG_WIDTH(56, s) FALTUNG_FROM_64(s ", %28, %29, %30, %31")
#define FALTUNG_FROM_64(s) FALTUNG_WIDTH(64, s) FALTUNG_FROM_72(s ", %32, %33, %34, %35")
#define FALTUNG_FROM_72(s) FALTUNG_WIDTH(72, s) FALTUNG_FROM_80(s ", %36, %37, %38, %39")
#define FALTUNG_FROM_80(s) FALTUNG_WIDTH(80, s) FALTUNG_FROM_88(s ", %40, %41, %42, %43")
#define FALTUNG_FROM_88(s) FALTUNG_WIDTH(88, s) FALTUNG_FROM_96(s ", %44, %45, %46, %47")
#define FALTUNG_FROM_96(s) FALTUNG_WIDTH(96, s) FALTUNG_FROM_104(s ", %48, %49, %50, %51")
#define FALTUNG_FROM_104(s) FALTUNG_WIDTH(104, s) FALTUNG_FROM_112(s ", %52, %53, %54, %55")
#define FALTUNG_FROM_112(s) FALTUNG_WIDTH(112, s) FALTUNG_FROM_120(s ", %56, %57, %58, %59")
#define FALTUNG_FROM_120(s) FALTUNG_WIDTH(120, s) FALTUNG_FROM_128(s ", %60, %61, %62, %63")
#define FALTUNG_FROM_128(s) FALTUNG_WIDTH(128, s)

template <class Element, int Columns, bool IsTurned>
__forceinline__ void start_instruction(float (*d)[4], const Bits<16>& a, unsigned long b) {
  FALTUNG_FROM_8("%0, %1, %2, %3")
}

/// Starts sums += a b, two chunks deep, where b begins `bytes` after its first square. A row of a
/// square runs along the summed axis, or with `IsTurned`, which only two-byte types allow, along
/// the columns.
template <class Element, int Columns, bool IsTurned = false>
__forceinline__ void start_product(auto& sums, const Bits<16>& a, const Squares& b,
                                   unsigned bytes) {
  static_assert(Columns % 8 == 0 && Columns <= 256);
  // One instruction must fit the registers that a thread starts with.
  constexpr int eights = Columns > 128 ? Columns / 16 : Columns / 8;
  start_instruction<Element, 8 * eights, IsTurned>(sums.at, a, b.descriptor_at(bytes, 0));
  if constexpr (Columns > 128) {
    start_instruction<Element, Columns - 8 * eights, IsTurned>(sums.at + eights, a,
                                                               b.descriptor_at(bytes, eights));
  }
}

}  // namespace faltung::cuda
