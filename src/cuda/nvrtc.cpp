#include "cuda/nvrtc.hpp"

#include <fmt/format.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "cuda/library.hpp"
#include "faltung/error.hpp"
#include "runtime/digest.hpp"

namespace faltung::cuda {
namespace {

struct Nvrtc {
  Library library = open_either("libnvrtc.so.13", "libnvrtc.so.12");
  FALTUNG_IMPORT(nvrtcVersion);
  FALTUNG_IMPORT(nvrtcGetErrorString);
  FALTUNG_IMPORT(nvrtcCreateProgram);
  FALTUNG_IMPORT(nvrtcDestroyProgram);
  FALTUNG_IMPORT(nvrtcCompileProgram);
  FALTUNG_IMPORT(nvrtcGetProgramLogSize);
  FALTUNG_IMPORT(nvrtcGetProgramLog);
  FALTUNG_IMPORT(nvrtcGetCUBINSize);
  FALTUNG_IMPORT(nvrtcGetCUBIN);
};

const Nvrtc& nvrtc() {
  static const Nvrtc instance;
  return instance;
}

void check_nvrtc(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) throw Error(nvrtc().nvrtcGetErrorString(result));
}

std::string log_of(nvrtcProgram program) {
  std::size_t size = 0;
  check_nvrtc(nvrtc().nvrtcGetProgramLogSize(program, &size));
  std::vector<char> log(size + 1);
  check_nvrtc(nvrtc().nvrtcGetProgramLog(program, log.data()));
  return log.data();
}

std::array<std::string, 3> options_for(int architecture) {
  // The suffix admits the instructions that Hopper alone has.
  const char* suffix = architecture == 90 ? "a" : "";
  return {fmt::format("--gpu-architecture=sm_{}{}", architecture, suffix), "--std=c++20",
          "--device-as-default-execution-space"};
}

std::pair<int, int> version() {
  std::pair<int, int> numbers;
  check_nvrtc(nvrtc().nvrtcVersion(&numbers.first, &numbers.second));
  return numbers;
}

}  // namespace

std::string nvrtc_version() {
  const auto [major, minor] = version();
  return fmt::format("{}.{}", major, minor);
}

std::string describe_compiler(int architecture) {
  static const std::string headers = [] {
    std::string all;
    for (const EmbeddedHeader& header : embedded_headers())
      all.append(header.path).append(header.text);
    return hex_digest_of(all);
  }();
  return fmt::format("nvrtc {}; {}; headers {}", nvrtc_version(),
                     fmt::join(options_for(architecture), " "), headers);
}

std::string compile_to_cubin(const std::string& source, int architecture) {
  std::vector<const char*> paths;
  std::vector<const char*> texts;
  for (const EmbeddedHeader& header : embedded_headers()) {
    paths.push_back(header.path);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  check_nvrtc(nvrtc().nvrtcCreateProgram(&program, source.c_str(), "kernel.cu",
                                         static_cast<int>(paths.size()), texts.data(),
                                         paths.data()));
  const std::unique_ptr<nvrtcProgram, decltype(Nvrtc::nvrtcDestroyProgram)> owner(
      &program, nvrtc().nvrtcDestroyProgram);

  const auto words = options_for(architecture);
  std::vector<const char*> options(words.size());
  std::ranges::transform(words, options.begin(), &std::string::c_str);
  // It changes no binary, and shortens the parsing, which only one thread at a time can do.
  if (version() >= std::pair(12, 4)) options.push_back("--minimal");
  const auto count = static_cast<int>(options.size());
  if (nvrtc().nvrtcCompileProgram(program, count, options.data()) != NVRTC_SUCCESS) {
    throw Error("NVRTC could not compile a kernel: " + log_of(program));
  }
  std::size_t size = 0;
  check_nvrtc(nvrtc().nvrtcGetCUBINSize(program, &size));
  std::string cubin(size, '\0');
  check_nvrtc(nvrtc().nvrtcGetCUBIN(program, cubin.data()));
  return cubin;
}

}  // namespace faltung::cuda
