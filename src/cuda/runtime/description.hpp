// What a GPU is, and which libraries serve it. Neither call creates a context.
#pragma once

#include <span>
#include <string>

#include "cuda/runtime/limits.hpp"
#include "faltung/device.hpp"

namespace faltung::cuda {

GpuLimits limits_of(int index);

DeviceInfo describe_device(int index);
/// See Backend::fingerprint.
std::string fingerprint_of(int index);

/// See Backend::shipped_rankings. The build generates this function from hopper.jsonl.
std::span<const char* const> hopper_rankings();

}  // namespace faltung::cuda
