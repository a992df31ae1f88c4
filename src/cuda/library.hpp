// NVIDIA's libraries open at run time, so that one build serves machines with and without them.
#pragma once

#include <string>

namespace faltung::cuda {

/// Stays loaded for the life of the process: these libraries do not survive being closed.
class Library {
 public:
  /// Looks by soname first, which finds a copy that a framework has loaded, then in the toolkit and
  /// in NVIDIA's pip packages. Throws Error.
  explicit Library(std::string soname);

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

/// For a library whose functions are the same in two versions. Throws Error.
Library open_either(std::string newer, std::string older);

}  // namespace faltung::cuda

#define FALTUNG_SPELL(name) #name
/// Declares a member that calls `name` in the Library member called `library`. Going through two
/// macros applies the headers' renamings, such as cuMemAlloc to cuMemAlloc_v2.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FALTUNG_IMPORT(name) \
  decltype(&::name) name = library.find<decltype(::name)>(FALTUNG_SPELL(name))
// NOLINTEND(bugprone-macro-parentheses)
