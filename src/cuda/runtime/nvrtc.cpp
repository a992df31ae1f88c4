#include "cuda/runtime/nvrtc.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "cuda/runtime/library.hpp"
#include "faltung/error.hpp"
#include "runtime/background.hpp"

namespace faltung::cuda {
namespace {

struct Nvrtc {
  Library library = open_either("libnvrtc.so.12", "libnvrtc.so.13");
  FALTUNG_IMPORT(nvrtcVersion);
  FALTUNG_IMPORT(nvrtcGetErrorString);
  FALTUNG_IMPORT(nvrtcCreateProgram);
  FALTUNG_IMPORT(nvrtcDestroyProgram);
  FALTUNG_IMPORT(nvrtcCompileProgram);
  FALTUNG_IMPORT(nvrtcGetProgramLogSize);
  FALTUNG_IMPORT(nvrtcGetProgramLog);
  FALTUNG_IMPORT(nvrtcGetCUBINSize);
  FALTUNG_IMPORT(nvrtcGetCUBIN);
  FALTUNG_IMPORT(nvrtcGetPTXSize);
  FALTUNG_IMPORT(nvrtcGetPTX);
  FALTUNG_IMPORT(nvrtcGetNumSupportedArchs);
  FALTUNG_IMPORT(nvrtcGetSupportedArchs);
  // Declared here, since older headers lack it. Null before NVRTC 12.8.
  using SetFlowCallback = nvrtcResult(nvrtcProgram, int (*cancels)(void*, void*), void* payload);
  SetFlowCallback* set_flow_callback = nullptr;

  // NVRTC asks for its builtins by name alone, and some of pip's builds do not look beside
  // themselves.
  Nvrtc() {
    int major = 0;
    int minor = 0;
    nvrtcVersion(&major, &minor);
    const auto path = library.folder() / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
    dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    try {
      set_flow_callback = library.find<SetFlowCallback>("nvrtcSetFlowCallback");
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an exit then waits for the compiler.
    }
  }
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

// A cubin also runs on later GPUs of its major version. For any other the driver compiles PTX.
std::string target_for(int architecture) {
  int count = 0;
  check_nvrtc(nvrtc().nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  check_nvrtc(nvrtc().nvrtcGetSupportedArchs(known.data()));
  std::erase_if(known, [&](int one) { return one > architecture; });
  if (known.empty())
    throw Error(fmt::format("the GPU is sm_{}, expected one that NVRTC {} knows", architecture,
                            nvrtc_version()));
  const int nearest = std::ranges::max(known);
  // The suffix admits the instructions that Hopper alone has.
  if (architecture == 90) return "sm_90a";
  return fmt::format("{}_{}", nearest / 10 == architecture / 10 ? "sm" : "compute", nearest);
}

std::array<std::string, 3> options_for(int architecture) {
  return {"--gpu-architecture=" + target_for(architecture), "--std=c++20",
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

std::string describe_compiler(int architecture, std::string_view header) {
  const std::span<const EmbeddedHeader> headers = embedded_headers();
  const auto found = std::ranges::find(headers, header, &EmbeddedHeader::path);
  if (found == headers.end()) throw Error(fmt::format("the library has no header {}", header));
  return fmt::format("nvrtc {}; {}; headers {}", nvrtc_version(),
                     fmt::join(options_for(architecture), " "), found->digest);
}

std::string compile_kernel(const std::string& source, int architecture) {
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
  struct Flow {
    const std::stop_token* stop = background_stop();
    std::shared_ptr<void> parser;
  } flow;
  if (flow.stop != nullptr && nvrtc().set_flow_callback != nullptr) {
    flow.parser = wait_for_parser(*flow.stop);
    // Its first call follows the parsing.
    const auto cancels = [](void* payload, void* /*reserved*/) {
      Flow& own = *static_cast<Flow*>(payload);
      own.parser = nullptr;
      return own.stop->stop_requested() ? 1 : 0;
    };
    check_nvrtc(nvrtc().set_flow_callback(program, cancels, &flow));
  }
  if (nvrtc().nvrtcCompileProgram(program, count, options.data()) != NVRTC_SUCCESS) {
    stop_background_if_asked();
    throw Error("NVRTC could not compile a kernel: " + log_of(program));
  }
  const bool is_ptx = target_for(architecture).starts_with("compute");
  std::size_t size = 0;
  check_nvrtc((is_ptx ? nvrtc().nvrtcGetPTXSize : nvrtc().nvrtcGetCUBINSize)(program, &size));
  std::string binary(size, '\0');
  check_nvrtc((is_ptx ? nvrtc().nvrtcGetPTX : nvrtc().nvrtcGetCUBIN)(program, binary.data()));
  return binary;
}

}  // namespace faltung::cuda
