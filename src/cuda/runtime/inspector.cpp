#include "cuda/runtime/inspector.hpp"

#include <algorithm>
#include <numeric>

#include "cuda/runtime/inspection.hpp"
#include "problem/checked.hpp"
#include "runtime/memory.hpp"

namespace faltung::cuda {
namespace {

using Word = unsigned long long;

constexpr std::size_t most_inspected_words = 1U << 16U;
constexpr std::int64_t most_inspecting_blocks = 2048;

Word infinity_in(DType dtype) {
  if (dtype == DType::f64) return 0x7ff0000000000000U;
  if (dtype == DType::f32) return 0x7f800000U;
  return dtype == DType::f16 ? 0x7c00U : 0x7f80U;
}

class GpuInspector final : public Inspector {
 public:
  GpuInspector(Backend& backend, Kernel kernel)
      : backend_(backend),
        kernel_(std::move(kernel)),
        words_(backend, most_inspected_words * sizeof(Word)) {}

  std::int64_t count_nans(const void* memory, DType dtype, std::int64_t count) override {
    const std::scoped_lock lock(mutex_);
    std::vector<std::int64_t> counts(blocks_for(count));
    run(memory, dtype, count, infinity_in(dtype), counts);
    return std::reduce(counts.begin(), counts.end());
  }

  void gather(const void* memory, DType dtype, std::span<std::int64_t> offsets) override {
    const std::scoped_lock lock(mutex_);
    while (!offsets.empty()) {
      const std::span part = offsets.first(std::min(offsets.size(), most_inspected_words));
      backend_.copy(words_.data(), part.data(), part.size_bytes(), backend_.own_stream());
      run(memory, dtype, std::ssize(part), 0, part);
      offsets = offsets.subspan(part.size());
    }
  }

 private:
  static std::int64_t blocks_for(std::int64_t count) {
    return std::min(ceil_div(count, std::int64_t{inspection_threads}), most_inspecting_blocks);
  }

  void run(const void* memory, DType dtype, std::int64_t count, Word infinity,
           std::span<std::int64_t> results) {
    const InspectionArguments arguments{memory, reinterpret_cast<Word*>(words_.data()),
                                        static_cast<Word>(count), infinity,
                                        static_cast<int>(size_of(dtype))};
    kernel_(blocks_for(count), &arguments, backend_.own_stream());
    backend_.copy(results.data(), words_.data(), results.size_bytes(), backend_.own_stream());
  }

  Backend& backend_;
  Kernel kernel_;
  std::mutex mutex_;
  Memory words_;
};

}  // namespace

KernelSpec inspection_kernel() {
  return {"runtime/inspection.cuh", "inspect", "InspectionArguments", inspection_threads};
}

std::unique_ptr<Inspector> make_inspector(Backend& backend, Kernel kernel) {
  return std::make_unique<GpuInspector>(backend, std::move(kernel));
}

}  // namespace faltung::cuda
