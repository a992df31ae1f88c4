#include "onnx.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <strings.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>

#include "files.hpp"

namespace faltung::cli {
namespace {

// The current folder leaves the path, since a model's folder may well hold an onnx.py. The reader
// prints JSON, or with status 2 what is wrong.
constexpr const char* reader = R"(
import sys
sys.path = [folder for folder in sys.path if folder]
try:
    from faltung._onnx import main
except ImportError as error:
    print(f"{sys.executable} says {error}, expected the Python packages faltung and onnx", end="")
    sys.exit(2)
sys.exit(main(sys.argv[1:]))
)";

struct Output {
  int status;
  std::string text;
};

Output run_program(std::vector<std::string> words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Error(std::strerror(errno));
  const FilePtr output(fdopen(ends[0], "rb"), std::fclose);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  pid_t child = 0;
  const int error =
      !output ? ENOMEM
              : posix_spawnp(&child, pointers[0], &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error != 0) {
    throw InvalidArgument(fmt::format("cannot start {}: {}, expected a Python to read ONNX with",
                                      words[0], std::strerror(error)));
  }
  Output result{0, read_up_to(output.get(), std::numeric_limits<std::size_t>::max())};
  if (waitpid(child, &result.status, 0) != child) throw Error(std::strerror(errno));
  return result;
}

}  // namespace

bool is_onnx(const std::string& source) {
  return strcasecmp(std::filesystem::path(source).extension().c_str(), ".onnx") == 0;
}

std::string layers_of_onnx(const std::string& path, const LayerArguments& arguments,
                           std::vector<Omission>& left_out) {
  const char* python = std::getenv("FALTUNG_PYTHON");
  std::vector<std::string> words{python != nullptr && *python != 0 ? python : "python3", "-c",
                                 reader, "--model=" + path};
  for (const std::string& axis : arguments.axes) words.push_back("--axis=" + axis);
  for (const std::string& example : arguments.examples) words.push_back("--example=" + example);
  for (const std::string& pass : arguments.passes) words.push_back("--pass=" + pass);
  if (arguments.batch) words.push_back(fmt::format("--batch={}", *arguments.batch));
  const auto [status, text] = run_program(words);
  if (WIFEXITED(status) && WEXITSTATUS(status) == bad_input) throw InvalidArgument(text);
  const auto found = nlohmann::json::parse(text, nullptr, false);
  if (status != 0 || !found.is_object())
    throw Error(fmt::format("{} failed while reading {}", words[0], path));
  for (const auto& one : found.at("left_out"))
    left_out.push_back({one.at("name"), one.at("reason")});
  return found.at("layers");
}

}  // namespace faltung::cli
