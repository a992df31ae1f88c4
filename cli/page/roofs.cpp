#include "page/roofs.hpp"

#include <fmt/core.h>

namespace faltung::cli {

Roofs measure_roofs(const Problem& problem, Device device) {
  Engine engine({.selection = {.mode = Select::tune}, .store = {.folder = ""}});
  const DType dtype = problem.dtype();
  const auto probe = [&](std::string_view text) {
    return Problem::parse(fmt::format("{} dtype={} layout=nhwc allow_tf32={:d}", text,
                                      to_string(dtype), problem.options().math.allow_tf32));
  };
  const auto seconds = [&](const Problem& one) { return engine.plan(one, device).benchmark(); };

  // It reads a tensor that outgrows the caches, and does next to nothing with it.
  const Problem sum = probe("backward_bias y=64x256x64x64");
  Roofs roofs{static_cast<double>(sum.y().element_count() * size_of(dtype)) / seconds(sum)};
  if (device == Device::cpu()) {
    roofs.flops = cpu_peak_for(dtype, measure_cpu_peak());
  } else {
    const Problem product = probe("forward x=2x4096x64x64 w=4096x4096x1x1");
    roofs.flops = product.flops() / seconds(product);
  }
  return roofs;
}

}  // namespace faltung::cli
