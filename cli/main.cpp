// The command line: arguments in, exit status out.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>

#include "commands.hpp"

namespace faltung::cli {
namespace {

void add_layer_options(CLI::App& command, LayerArguments& arguments) {
  const auto add_list = [&](const char* flag, std::vector<std::string>& list, const char* help) {
    return command.add_option(flag, list, help)->delimiter(',')->allow_extra_args(false);
  };
  command
      .add_option("layers", arguments.sources,
                  "A problem such as \"x=8x64x56x56 w=64x64x3x3 pad=1\", a file of layers (text "
                  "form, table or benchdnn), or - for standard input")
      ->required();
  add_list("--pass", arguments.passes, "Only these passes (default: the three convolutions)")
      ->check(CLI::IsMember({"forward", "backward_data", "backward_filter", "backward_bias"}));
  add_list("--dtype", arguments.dtypes, "Types for layers that name none (default: f32)")
      ->check(CLI::IsMember({"f64", "f32", "f16", "bf16"}));
  add_list("--layout", arguments.layouts, "Layouts for layers that name none (default: nchw)")
      ->check(CLI::IsMember({"nchw", "nhwc"}));
  add_list("--name", arguments.names, "Only the layers with these names");
  add_list("--family", arguments.families, "Only the layers of these families");
  command.add_option("--with", arguments.fields,
                     "More fields for layers that lack them, such as \"allow_tf32=1\"");
  command.add_option("--batch", arguments.batch, "Replace every layer's batch")
      ->check(CLI::Range(std::int64_t{0}, std::int64_t{1} << 56));
  command.add_option("--sample", arguments.sample, "Only this many layers, drawn by --seed")
      ->check(CLI::Range(std::int64_t{1}, std::int64_t{1} << 56));
  command.add_option("--seed", arguments.seed,
                     "Seeds --sample and the data of checks (default: 0)");
}

void add_run_options(CLI::App& command, RunArguments& arguments) {
  command
      .add_option("problem", arguments.problem,
                  "The pass and its fields, such as \"forward pad=1\". Shapes and type come from "
                  "the files; backward_data needs x=SHAPE and backward_filter w=SHAPE")
      ->required();
  command.add_option("--x", arguments.x, "The input (.npy)");
  command.add_option("--w", arguments.w, "The filter (.npy)");
  command.add_option("--dy", arguments.dy, "The output's gradient, for a backward pass (.npy)");
  command.add_option("--bias", arguments.bias, "A bias to add (.npy)");
  command.add_option("--out", arguments.out, "The result (.npy); read first when beta is not 0")
      ->required();
}

int dispatch(int argc, char** argv) {
  CLI::App app("Faltung runs a convolution by the fastest correct method on this machine.",
               "faltung");
  app.set_version_flag("--version", FALTUNG_VERSION);
  app.require_subcommand(1);
  app.footer("Exit status: 0 for success, 1 for a failed check or run, 2 for bad input.");

  Session session;
  std::optional<std::string> device;
  RunArguments files;
  LayerArguments layers;
  bool all_candidates = false;
  const auto add_command = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    command.add_option("--device", device,
                       "cpu, cuda or cuda:N (default: the GPU if there is one)");
    command.add_flag("--json", session.json, "Print the results as JSON");
    return command;
  };
  add_run_options(add_command("run", "Convolve tensors from .npy files"), files);
  add_layer_options(add_command("tune", "Race the algorithms and show each layer's pick"), layers);
  add_layer_options(add_command("bench", "Time each pick beside cuDNN or the CPU's peak"), layers);
  add_layer_options(add_command("explain", "List every candidate's time, or its reason"), layers);
  CLI::App& verify_command = add_command("verify", "Hold each pick's results against float64");
  add_layer_options(verify_command, layers);
  verify_command.add_flag("--all", all_candidates,
                          "Check every timed candidate, not only the pick");
  add_command("devices", "List the devices and the libraries found for them");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? success : bad_input;
  }
  if (device) {
    session.device = Device::parse(*device);
  } else if (session.engine.devices().size() > 1) {
    session.device = Device::cuda();
  }
  if (app.got_subcommand("run")) return run(session, files);
  if (app.got_subcommand("tune")) return tune(session, layers);
  if (app.got_subcommand("bench")) return bench(session, layers);
  if (app.got_subcommand("explain")) return explain(session, layers);
  if (app.got_subcommand("verify")) return verify(session, layers, all_candidates);
  return devices(session, device.has_value());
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
