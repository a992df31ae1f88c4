// The flags of each command, and the engine settings that they stand for.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>

#include "commands.hpp"

namespace faltung::cli {

struct CommonArguments {
  std::optional<std::string> device;
  bool json = false;
  std::optional<std::string> store;
  std::optional<std::string> select;
  std::optional<std::string> retune;
  std::optional<double> tuning_seconds;
  std::string algorithm;
  bool strict = false;
  std::optional<std::string> workspace_limit;
};

void add_common_options(CLI::App& command, CommonArguments& arguments, const char* device_help);
void add_selection_options(CLI::App& command, CommonArguments& arguments);
void add_layer_options(CLI::App& command, LayerArguments& arguments);
void add_run_options(CLI::App& command, RunArguments& arguments);
void add_store_actions(CLI::App& command, CommonArguments& common, StoreArguments& arguments);

/// Throws InvalidArgument.
Settings settings_of(const CommonArguments& arguments);

}  // namespace faltung::cli
