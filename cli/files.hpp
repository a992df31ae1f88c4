// Reads and writes the user's files.
#pragma once

#include <cstdio>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>

namespace faltung::cli {

using FilePtr = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

/// These throw InvalidArgument.
FilePtr open_input(const std::string& path);
/// Fewer bytes only at the end of the file. It takes no more memory than the file fills.
std::string read_up_to(std::FILE* file, std::size_t bytes);
/// For a result that takes long to make: what write_file() can be seen to fail on.
void expect_writable(const std::string& path);

/// Replaces a regular file in one step, so that a failure leaves it as it was. Throws Error.
void write_file(const std::string& path, std::initializer_list<std::string_view> parts);

}  // namespace faltung::cli
