// The subcommands. Each returns its exit status, and throws InvalidArgument for bad input.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "faltung/faltung.hpp"

namespace faltung::cli {

inline constexpr int success = 0;
inline constexpr int failure = 1;
inline constexpr int bad_input = 2;

struct Session {
  Engine engine;
  Device device;
  bool json = false;
};

/// Which layers to work on. The lists of types and layouts multiply.
struct LayerArguments {
  std::vector<std::string> sources;
  std::vector<std::string> passes;
  std::vector<std::string> dtypes;
  std::vector<std::string> layouts;
  std::vector<std::string> names;
  std::vector<std::string> families;
  /// For ONNX models.
  std::vector<std::string> axes;
  std::vector<std::string> examples;
  std::string fields;
  std::optional<std::int64_t> batch;
  std::optional<std::size_t> sample;
  std::uint64_t seed = 0;
};

struct RunArguments {
  std::string problem;
  std::string x;
  std::string w;
  std::string dy;
  std::string bias;
  std::string out;
};

struct StoreArguments {
  std::string action;
  std::string file;
  std::optional<double> max_days;
  StoreSettings settings;
  bool only_chosen_device = false;
};

int run(Session& session, const RunArguments& arguments);
int tune(Session& session, const LayerArguments& arguments);
/// With a path, it also writes a page there.
int bench(Session& session, const LayerArguments& arguments,
          const std::optional<std::string>& page);
int explain(Session& session, const LayerArguments& arguments);
int verify(Session& session, const LayerArguments& arguments, bool all_candidates);
int store(Session& session, const StoreArguments& arguments);
int devices(Session& session, bool only_chosen);

}  // namespace faltung::cli
