// Copies by TMA, Hopper's tensor memory accelerator. One thread starts a whole tile, and what lies
// outside the tensor becomes zeros.
#pragma once

#include "cuda/device/pipeline.cuh"
#include "cuda/device/tma.hpp"

namespace faltung::cuda {

/// Of a map whose rows count along one axis. `barrier` must expect the bytes.
__forceinline__ void start_tile(void* to, const TensorMap& map, int place, int row,
                                MBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(&map), "r"(place), "r"(row), "r"(shared_address(&barrier))
      : "memory");
}

/// Of any other. At the end of an axis, the rows go on in the next.
__forceinline__ void start_tile(void* to, const TensorMap& map, int place, const int (&row)[3],
                                MBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %7};" ::"r"(shared_address(to)),
      "l"(&map), "r"(place), "r"(row[0]), "r"(row[1]), "r"(row[2]), "r"(shared_address(&barrier)),
      "h"(short{0})
      : "memory");
}

}  // namespace faltung::cuda
