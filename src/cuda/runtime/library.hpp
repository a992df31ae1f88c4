// NVIDIA's libraries open at run time, so that one build serves machines with and without them.
#pragma once

#include <filesystem>
#include <string>

namespace faltung::cuda {

/// Stays loaded for the life of the process: these libraries do not survive being closed.
class Library {
 public:
  /// Takes a copy that the process has loaded, or one from the pip packages beside it, or else the
  /// system's. Throws Error.
  explicit Library(std::string soname);

  /// Where it was found.
  std::filesystem::path folder() const;

  /// Throws Error.
  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  std::string soname_;
  void* handle_ = nullptr;
};

/// For a library whose functions are the same in CUDA 12 and 13. It takes the version that the
/// process has loaded, of this library or else of another, and never one that the driver is too old
/// for. Throws Error.
Library open_either(const std::string& for_cuda_12, const std::string& for_cuda_13);

}  // namespace faltung::cuda

#define FALTUNG_SPELL(name) #name
/// Declares a member that calls `name` in the Library member called `library`. Going through two
/// macros applies the headers' renamings, such as cuMemAlloc to cuMemAlloc_v2.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FALTUNG_IMPORT(name) \
  decltype(&::name) name = library.find<decltype(::name)>(FALTUNG_SPELL(name))
// NOLINTEND(bugprone-macro-parentheses)
