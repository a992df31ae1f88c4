// The CUDA back end, as the engine sees it. A build without the toolkit links absent.cpp instead.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "algorithm/algorithm.hpp"
#include "algorithm/streaming.hpp"
#include "runtime/backend.hpp"
#include "runtime/kernel_cache.hpp"

namespace faltung::cuda {

struct Census {
  std::vector<DeviceInfo> devices;
  /// Why there are none.
  std::string reason;
};

/// Creates no context, so it costs no GPU memory.
Census find_devices();

struct OpenDevice {
  std::unique_ptr<Backend> backend;
  /// Must be destroyed before the backend, and so must its plans.
  Registry registry;
};

/// Throws InvalidArgument when there is no such GPU.
OpenDevice open_device(int index, KernelCache& kernels);

/// For a valid operation, on a back end from open_device, which must outlive the pass.
StreamingPass plan_streaming(Backend& backend, const StreamingOp& op);

}  // namespace faltung::cuda
