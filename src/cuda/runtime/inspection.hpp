// The arguments of the kernel that looks at test results, shared by the host and the device.
#pragma once

namespace faltung::cuda {

inline constexpr int inspection_threads = 256;

struct InspectionArguments {
  const void* memory;
  /// Offsets to replace by the elements there, or else one count of NaNs for each block.
  unsigned long long* words;
  unsigned long long count;
  /// The bits of an infinity when NaNs are counted, and otherwise 0.
  unsigned long long infinity;
  int element_bytes;
};

}  // namespace faltung::cuda
