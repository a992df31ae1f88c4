// The command line: arguments in, exit status out.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include "commands.hpp"
#include "options.hpp"

namespace faltung::cli {
namespace {

int dispatch(int argc, char** argv) {
  CLI::App app("Faltung runs a convolution by the fastest correct method on this machine.",
               "faltung");
  app.set_version_flag("--version", FALTUNG_VERSION);
  app.require_subcommand(1);
  app.footer("Exit status: 0 for success, 1 for a failed check or run, 2 for bad input.");

  CommonArguments common;
  RunArguments files;
  LayerArguments layers;
  StoreArguments upkeep;
  std::optional<std::string> page;
  bool all_candidates = false;
  constexpr const char* device_help = "cpu, cuda or cuda:N (default: the GPU if there is one)";
  const auto add_command = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    add_common_options(command, common, device_help);
    add_selection_options(command, common);
    return command;
  };
  add_run_options(add_command("run", "Convolve tensors from .npy files"), files);
  add_layer_options(add_command("tune", "Race the algorithms and show each layer's pick"), layers);
  CLI::App& bench_command = add_command("bench", "Time each pick beside cuDNN or the CPU's peak");
  add_layer_options(bench_command, layers);
  bench_command.add_option("--report", page, "Also write the results as one page (.html)");
  add_layer_options(add_command("explain", "List every candidate's time, or its reason"), layers);
  CLI::App& verify_command = add_command("verify", "Hold each pick's results against float64");
  add_layer_options(verify_command, layers);
  verify_command.add_flag("--all", all_candidates, "Check every candidate, not only the pick");
  add_store_actions(
      *app.add_subcommand("store", "Show, move or trim the stored rankings and kernels"), common,
      upkeep);
  add_common_options(
      *app.add_subcommand("devices", "List the devices and the libraries found for them"), common,
      device_help);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? success : bad_input;
  }
  Settings settings = settings_of(common);
  // A report on a list of shapes is wanted for each of them.
  if (!common.retune && !app.got_subcommand("run")) settings.selection.retune = Retune::always;
  // The command has no other threads that tuning could disturb.
  if (!common.select && std::getenv("FALTUNG_SELECT") == nullptr)
    settings.selection.mode = Select::tune;
  if (!common.select && all_candidates) settings.selection.mode = Select::exhaustive;
  Session session{Engine(settings), common.device ? Device::parse(*common.device) : Device::cpu(),
                  common.json};
  if (app.got_subcommand("store")) {
    settings.store.max_bytes = upkeep.settings.max_bytes;
    upkeep.settings = settings.store;
    upkeep.only_chosen_device = common.device.has_value();
    return store(session, upkeep);
  }
  if (!common.device && session.engine.devices().size() > 1) session.device = Device::cuda();
  if (app.got_subcommand("run")) return run(session, files);
  if (app.got_subcommand("tune")) return tune(session, layers);
  if (app.got_subcommand("bench")) return bench(session, layers, page);
  if (app.got_subcommand("explain")) return explain(session, layers);
  if (app.got_subcommand("verify")) return verify(session, layers, all_candidates);
  return devices(session, common.device.has_value());
}

int complain(const char* message, int status) noexcept {
  std::fprintf(stderr, "faltung: %s\n", message);
  return status;
}

}  // namespace
}  // namespace faltung::cli

int main(int argc, char** argv) {
  using namespace faltung::cli;
  try {
    const int status = dispatch(argc, argv);
    const bool printed = std::fflush(stdout) == 0 && std::ferror(stdout) == 0;
    return printed ? status : complain("cannot write the results", failure);
  } catch (const faltung::InvalidArgument& error) {
    return complain(error.what(), bad_input);
  } catch (const std::bad_alloc&) {
    return complain("out of memory", failure);
  } catch (const std::exception& error) {
    return complain(error.what(), failure);
  }
}
