// Names for devices and streams, free of CUDA's types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace faltung {

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  /// Reads "cpu", "cuda" or "cuda:N".
  static Device parse(std::string_view text);

  bool operator==(const Device&) const = default;
};

std::string to_string(Device device);

/// A cudaStream_t or CUstream; null is the default stream. The CPU ignores it and runs at once.
struct Stream {
  void* handle = nullptr;
};

struct DeviceInfo {
  Device device;
  std::string name;
  std::size_t memory_bytes = 0;
  /// Labelled facts for people to read, such as library versions. The labels may change.
  std::vector<std::pair<std::string, std::string>> details;
};

/// Times f32 multiply-adds on all the threads that Faltung uses, and returns FLOP/s.
double measure_cpu_peak();

}  // namespace faltung
#pragma GCC visibility pop
