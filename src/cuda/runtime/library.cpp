#include "cuda/runtime/library.hpp"

#include <dlfcn.h>
#include <fmt/core.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include "faltung/error.hpp"

namespace faltung::cuda {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> loaded_objects() {
  std::vector<fs::path> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t /*size*/, void* found) {
        static_cast<std::vector<fs::path>*>(found)->emplace_back(info->dlpi_name);
        return 0;
      },
      &paths);
  return paths;
}

bool is_loaded(const std::string& soname) {
  void* const handle = dlopen(soname.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle != nullptr) dlclose(handle);
  return handle != nullptr;
}

// In a wheel, this code lies one folder below site-packages.
fs::path own_site_packages() {
  Dl_info info{};
  link_map* own = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_site_packages), &info, reinterpret_cast<void**>(&own),
          RTLD_DL_LINKMAP);
  std::error_code ignored;
  const bool is_program = own == nullptr || *own->l_name == '\0';
  return fs::canonical(is_program ? "/proc/self/exe" : own->l_name, ignored)
      .parent_path()
      .parent_path();
}

std::vector<fs::path> folders_in(const fs::path& parent) {
  std::vector<fs::path> folders;
  std::error_code error;
  for (fs::directory_iterator entry(parent, error), end; entry != end; entry.increment(error))
    folders.push_back(*entry);
  std::ranges::sort(folders);
  return folders;
}

// Pip has a folder for each library of CUDA 12, and one for most of CUDA 13's.
void add_packages(const fs::path& site_packages, std::vector<fs::path>& places) {
  for (const fs::path& package : folders_in(site_packages / "nvidia"))
    places.push_back(package / "lib");
}

// In the order of preference. The empty one stands for the loader's own search.
std::vector<fs::path> places_to_look() {
  std::vector<fs::path> places;
  for (const fs::path& object : loaded_objects()) {
    const fs::path above = object.parent_path().parent_path().parent_path();
    if (above.filename() == "nvidia" && places.empty()) add_packages(above.parent_path(), places);
  }
  add_packages(own_site_packages(), places);
  places.emplace_back();
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const char* root = secure_getenv(variable)) places.push_back(fs::path(root) / "lib64");
  }
  places.emplace_back("/usr/local/cuda/lib64");
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    const char* root = secure_getenv(variable);
    if (root == nullptr) continue;
    for (const fs::path& python : folders_in(places.emplace_back(fs::path(root) / "lib"))) {
      if (python.filename().string().starts_with("python3"))
        add_packages(python / "site-packages", places);
    }
  }
  return places;
}

bool has_driver_before_13() {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return false;
  int version = 0;
  const auto read = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDriverGetVersion"));
  return read != nullptr && read(&version) == 0 && version < 13000;
}

bool has_loaded_cuda(int major) {
  return std::ranges::any_of(
      std::array{"libcudart", "libcublasLt", "libnvrtc"},
      [&](const char* name) { return is_loaded(fmt::format("{}.so.{}", name, major)); });
}

}  // namespace

Library::Library(std::string soname)
    : soname_(std::move(soname)), handle_(dlopen(soname_.c_str(), RTLD_NOW | RTLD_NOLOAD)) {
  if (handle_ != nullptr) return;
  std::string failure;
  for (const fs::path& place : places_to_look()) {
    handle_ = dlopen((place / soname_).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (place.empty()) failure = dlerror();
  }
  throw Error(failure);
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw Error(fmt::format("{} is too old: it lacks {}", soname_, name));
  return address;
}

fs::path Library::folder() const {
  link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0
             ? fs::path(map->l_name).parent_path()
             : "";
}

Library open_either(const std::string& for_cuda_12, const std::string& for_cuda_13) {
  if (has_driver_before_13()) return Library(for_cuda_12);
  const bool prefers_12 = !is_loaded(for_cuda_13) &&
                          (is_loaded(for_cuda_12) || (has_loaded_cuda(12) && !has_loaded_cuda(13)));
  try {
    return Library(prefers_12 ? for_cuda_12 : for_cuda_13);
  } catch (const Error&) {
    return Library(prefers_12 ? for_cuda_13 : for_cuda_12);
  }
}

}  // namespace faltung::cuda
