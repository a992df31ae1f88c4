// Compiles device code at run time. It needs NVRTC, but neither a GPU nor the toolkit's headers.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace faltung::cuda {

struct EmbeddedHeader {
  const char* path;
  /// Of its code and all that it includes, without comments.
  const char* digest;
  const char* text;
};

/// The project's headers that device code may include. The build generates this function.
std::span<const EmbeddedHeader> embedded_headers();

/// Such as "13.0". Throws Error when NVRTC cannot be loaded.
std::string nvrtc_version();

/// All that the binary of a source which includes `header` depends on, but that source.
std::string describe_compiler(int architecture, std::string_view header);

/// A cubin, or PTX for a GPU that is newer than NVRTC. `architecture` is 90 for sm_90. Throws Error
/// with the compiler's log, and Interrupted in background work.
std::string compile_kernel(const std::string& source, int architecture);

}  // namespace faltung::cuda
