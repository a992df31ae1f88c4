#include "cuda/runtime/description.hpp"

#include <fmt/core.h>

#include <array>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/vendor/cudnn/cudnn.hpp"
#include "faltung/error.hpp"

namespace faltung::cuda {
namespace {

std::string version_or_reason(std::string (*version)()) {
  try {
    return version();
  } catch (const Error& error) {
    return fmt::format("missing ({})", error.what());
  }
}

}  // namespace

GpuLimits limits_of(int index) {
  const auto attribute = [&](CUdevice_attribute which) { return device_attribute(index, which); };
  return GpuLimits({10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                    attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                    attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                    attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
                    attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE),
                    attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE),
                    attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH),
                    attribute(CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)});
}

DeviceInfo describe_device(int index) {
  CUdevice device = 0;
  std::array<char, 256> name{};
  std::size_t memory = 0;
  int version = 0;
  check(driver().cuDeviceGet(&device, index), "find the device");
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "name the device");
  check(driver().cuDeviceTotalMem(&memory, device), "query the device");
  check(driver().cuDriverGetVersion(&version), "query the driver");
  const GpuLimits limits = limits_of(index);
  return {Device::cuda(index),
          name.data(),
          memory,
          {{"architecture", fmt::format("sm_{}", limits.architecture)},
           {"multiprocessors", std::to_string(limits.multiprocessors)},
           {"cuda driver", fmt::format("{}.{}", version / 1000, version % 1000 / 10)},
           {"nvrtc", version_or_reason(nvrtc_version)},
           {"cudnn", version_or_reason(cudnn_version)}}};
}

std::string fingerprint_of(int index) {
  const DeviceInfo info = describe_device(index);
  std::string fingerprint = info.name;
  for (const auto& [label, value] : info.details) {
    // Why a library is missing differs between like machines.
    fingerprint += fmt::format("; {} {}", label, value.substr(0, value.find(' ')));
  }
  return fingerprint;
}

}  // namespace faltung::cuda
