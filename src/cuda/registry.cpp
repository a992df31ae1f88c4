#include "algorithm/rewrites/rewrites.hpp"
#include "cuda/algorithms/algorithms.hpp"
#include "cuda/cuda.hpp"
#include "cuda/runtime/cuda_backend.hpp"
#include "cuda/streaming/streaming.hpp"
#include "cuda/vendor/cudnn/cudnn.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

// Sets `reason` when there are none.
int count_devices(std::string& reason) {
  int count = 0;
  try {
    check(driver().cuDeviceGetCount(&count), "count devices");
    reason = fmt::format("the driver reports {} GPUs", count);
  } catch (const Error& error) {
    reason = error.what();
  }
  return count;
}

StreamingPass plan_on(Gpu& gpu, const StreamingOp& op) {
  return std::visit([&](const auto& one) { return plan_pass(gpu, one); }, op);
}

}  // namespace

Registry make_own_algorithms(Gpu& gpu, const FftLibrary& library) {
  Registry registry;
  registry.push_back(make_depthwise(gpu));
  registry.push_back(make_toeplitz(gpu));
  registry.push_back(make_banded(gpu));
  registry.push_back(make_grouped(gpu));
  registry.push_back(make_thin(gpu));
  registry.push_back(make_dense(gpu));
  registry.push_back(make_stacked(gpu));
  registry.push_back(make_pointwise(gpu));
  registry.push_back(make_regions(gpu));
  registry.push_back(make_dots(gpu));
  registry.push_back(make_gemv(gpu));
  registry.push_back(make_implicit_gemm(gpu));
  registry.push_back(make_implicit_mma(gpu));
  registry.push_back(make_overlap_add(gpu));
  registry.push_back(make_fft(gpu, library));
  registry.push_back(make_channel_sums(gpu));
  registry.push_back(make_simple(gpu));
  add_rewrites(
      registry, [&gpu](const CopySpec& spec) { return plan_copy(gpu, spec); },
      gpu.limits().rates.bytes / 2, version_with({}));
  registry.push_back(make_fold());
  registry.push_back(make_split_bias());
  add_split_forms(registry, {[&gpu](const StreamingOp& op) { return plan_on(gpu, op); },
                             gpu.limits().rates.bytes, version_with({})});
  return registry;
}

Census find_devices() {
  Census census;
  const int count = count_devices(census.reason);
  for (int index = 0; index < count; ++index) census.devices.push_back(describe_device(index));
  return census;
}

OpenDevice open_device(int index, KernelCache& kernels) {
  expect_same_process();
  if (std::string reason; index < 0 || index >= count_devices(reason)) {
    reject("the device is cuda:{}, expected one that this machine has: {}", index, reason);
  }
  auto backend = std::make_unique<CudaBackend>(index, kernels);
  Registry registry = make_own_algorithms(backend->gpu(), open_cufft(backend->context()));
  registry.push_back(make_cublaslt(backend->gpu(), open_cublaslt(backend->context())));
  registry.push_back(make_cudnn(backend->context(), kernels));
  return {std::move(backend), std::move(registry)};
}

StreamingPass plan_streaming(Backend& backend, const StreamingOp& op) {
  return plan_on(dynamic_cast<CudaBackend&>(backend).gpu(), op);
}

}  // namespace faltung::cuda
