// The host's memory. Linux may promise more than there is, and then kill the process that touches
// it, so a large allocation asks here first.
#pragma once

#include <cstddef>
#include <filesystem>

namespace faltung {

std::size_t physical_memory();

/// What this process can still use, within its control groups' limits. It includes the file cache,
/// which the kernel gives up on demand. `root` holds proc/ and sys/.
std::size_t available_memory(const std::filesystem::path& root = "/");

/// Throws OutOfMemory unless this many bytes fit the available memory and swap space.
void expect_room_on_host(std::size_t bytes);

}  // namespace faltung
