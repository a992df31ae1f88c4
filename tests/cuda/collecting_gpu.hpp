// Stands in for a GPU, so that our algorithms can offer and plan without one.
#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "cuda/algorithms/algorithms.hpp"

namespace faltung::cuda {

class CollectingGpu final : public Gpu {
 public:
  explicit CollectingGpu(int architecture = 90, int shared_bytes = 227 * 1024)
      : limits_{architecture, 132, shared_bytes} {}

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
