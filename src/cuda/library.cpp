#include "cuda/library.hpp"

#include <dlfcn.h>
#include <fmt/core.h>
#include <glob.h>

#include <cstdlib>
#include <vector>

#include "faltung/error.hpp"

namespace faltung::cuda {
namespace {

std::vector<std::string> other_places(const std::string& soname) {
  std::vector<std::string> patterns;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const char* root = secure_getenv(variable))
      patterns.push_back(root + std::string("/lib64"));
  }
  patterns.emplace_back("/usr/local/cuda/lib64");
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const char* root = secure_getenv(variable)) {
      patterns.push_back(root + std::string("/lib/python3*/site-packages/nvidia/*/lib"));
    }
  }
  std::vector<std::string> paths;
  for (const std::string& pattern : patterns) {
    glob_t matches{};
    if (glob(fmt::format("{}/{}", pattern, soname).c_str(), 0, nullptr, &matches) == 0) {
      paths.insert(paths.end(), matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
    }
    globfree(&matches);
  }
  return paths;
}

}  // namespace

Library::Library(std::string soname)
    : soname_(std::move(soname)), handle_(dlopen(soname_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ != nullptr) return;
  const std::string failure = dlerror();
  for (const std::string& path : other_places(soname_)) {
    handle_ = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
  }
  throw Error(failure);
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw Error(fmt::format("{} is too old: it lacks {}", soname_, name));
  return address;
}

Library open_either(std::string newer, std::string older) {
  try {
    return Library(std::move(newer));
  } catch (const Error&) {
    return Library(std::move(older));
  }
}

}  // namespace faltung::cuda
