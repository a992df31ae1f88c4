// The inner loop of the filter gradients on Hopper. A warp waits at a product until it runs, and
// a load from shared memory waits behind the products' own. So operands load some products ahead.
#pragma once

#include "cuda/device/wgmma.cuh"

namespace faltung::cuda {

/// Runs `Products` products in each of `Steps` steps, with `Slots` operands in registers.
/// `fetch(step, product)` gives them in order, and may be asked for one step more.
/// `start(step, product, operand)` uses them.
template <int Steps, int Products, int Slots, class Fetch, class Start>
__forceinline__ void run_products(const Fetch& fetch, const Start& start) {
  // In a loop whose products change their slots, the compiler takes more registers than there are.
  constexpr bool loops = Slots == Products;
  constexpr int ahead = Slots - 1;
  Bits<16> operands[Slots];
  const auto slot = [&](int step, int product) -> Bits<16>& {
    return operands[((loops ? 0 : step * Products) + product) % Slots];
  };
  const auto load = [&](int step, int product) {
    const int own_step = step + product / Products;
    if (loops || own_step < Steps) slot(step, product) = fetch(own_step, product % Products);
  };
#pragma unroll
  for (int product = 0; product < ahead; ++product) load(0, product);
#pragma unroll(loops ? 2 : Steps)
  for (int step = 0; step < Steps; ++step) {
    // Once a product has started, the one before it is done, and its slot can load.
#pragma unroll
    for (int product = 0; product < Products; ++product) {
      begin_products();
      start(step, product, slot(step, product));
      end_products<1>();
      load(step, product + ahead);
    }
  }
  wait_for_products();
}

}  // namespace faltung::cuda
