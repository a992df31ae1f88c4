// Stands in for a GPU, so that our algorithms can offer and plan without one.
#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "cuda/algorithms/algorithms.hpp"

namespace faltung::cuda {

/// A T4, an A100, an RTX 4090, an H200, a B200 or an RTX 5090.
inline GpuAttributes typical_gpu(int architecture) {
  constexpr std::array<GpuAttributes, 6> gpus{
      {{75, 40, 64 << 10, 4 << 20, 1590000, 5001000, 256, 32},
       {80, 108, 163 << 10, 40 << 20, 1410000, 1593000, 5120, 2},
       {89, 128, 99 << 10, 72 << 20, 2520000, 10501000, 384, 64},
       {90, 132, 227 << 10, 60 << 20, 1980000, 3201000, 6016, 2},
       {100, 148, 227 << 10, 126 << 20, 1965000, 3996000, 7680, 2},
       {120, 170, 99 << 10, 96 << 20, 2407000, 14001000, 512, 64}}};
  return gpus.at(std::ranges::find(gpus, architecture, &GpuAttributes::architecture) -
                 gpus.begin());
}

class CollectingGpu final : public Gpu {
 public:
  explicit CollectingGpu(int architecture = 90) : limits_(typical_gpu(architecture)) {}

  GpuLimits limits() const override { return limits_; }

  Kernel load(const KernelSpec& spec) override {
    sources.insert(source_of(spec));
    headers.emplace(spec.header);
    most_shared_bytes = std::max(most_shared_bytes, spec.shared_bytes);
    return {};
  }

  TensorMapper mapper_for(const TileSpec& spec) override {
    tiles.push_back(spec);
    return {};
  }

  Registry algorithms() {
    return make_own_algorithms(
        *this, {[this] { return fft_absence; }, [](const FftSpec&) { return Fft{}; }});
  }

  std::string fft_absence;
  std::set<std::string> sources;
  std::set<std::string> headers;
  std::vector<TileSpec> tiles;
  int most_shared_bytes = 0;

 private:
  GpuLimits limits_;
};

}  // namespace faltung::cuda
