#include "options.hpp"

#include <map>

namespace faltung::cli {
namespace {

std::map<std::string, Select> modes() {
  return {
      {"heuristic", Select::heuristic}, {"tune", Select::tune}, {"exhaustive", Select::exhaustive}};
}

std::map<std::string, Retune> retunings() {
  return {{"never", Retune::never}, {"when_far", Retune::when_far}, {"always", Retune::always}};
}

void add_store_option(CLI::App& command, CommonArguments& arguments) {
  command.add_option(
      "--store", arguments.store,
      "FOLDER[:READ_ONLY]..., or none (default: FALTUNG_STORE, or the user's cache)");
}

}  // namespace

void add_common_options(CLI::App& command, CommonArguments& arguments, const char* device_help) {
  command.add_option("--device", arguments.device, device_help);
  command.add_flag("--json", arguments.json, "Print the results as JSON");
}

void add_selection_options(CLI::App& command, CommonArguments& arguments) {
  command
      .add_option("--select", arguments.select, "How to choose (default: FALTUNG_SELECT, or tune)")
      ->check(CLI::IsMember(modes()));
  command
      .add_option("--retune", arguments.retune,
                  "When a new batch or image size is tuned (default: always, but when_far for run)")
      ->check(CLI::IsMember(retunings()));
  command.add_option("--tuning-seconds", arguments.tuning_seconds,
                     "The time budget of tune for one problem (default: 1)");
  command.add_option("--algorithm", arguments.algorithm,
                     "Pin an algorithm, such as cudnn, or one candidate as explain names it");
  command.add_flag("--strict", arguments.strict, "Fail where the pinned algorithm cannot run");
  command.add_option(
      "--workspace-limit", arguments.workspace_limit,
      "Bytes such as 512M, or a share of free memory (default: FALTUNG_WORKSPACE_LIMIT, or 25%)");
  add_store_option(command, arguments);
}

void add_layer_options(CLI::App& command, LayerArguments& arguments) {
  const auto add_list = [&](const char* flag, std::vector<std::string>& list, const char* help) {
    return command.add_option(flag, list, help)->delimiter(',')->allow_extra_args(false);
  };
  command
      .add_option("layers", arguments.sources,
                  "A problem such as \"x=8x64x56x56 w=64x64x3x3 pad=1\", a file of layers (text "
                  "form, table, benchdnn, or a log of oneDNN, MIOpen or cuDNN), an .onnx model, or "
                  "- for standard input")
      ->required();
  add_list("--pass", arguments.passes, "Only these passes (default: the three convolutions)")
      ->check(CLI::IsMember({"forward", "backward_data", "backward_filter", "backward_bias"}));
  add_list("--dtype", arguments.dtypes, "Types for layers that name none (default: f32)")
      ->check(CLI::IsMember({"f64", "f32", "f16", "bf16"}));
  add_list("--layout", arguments.layouts, "Layouts for layers that name none (default: nchw)")
      ->check(CLI::IsMember({"nchw", "nhwc"}));
  add_list("--name", arguments.names, "Only the layers with these names");
  add_list("--family", arguments.families, "Only the layers of these families");
  add_list("--axis", arguments.axes,
           "For an ONNX model: AXIS=SIZE for a dynamic axis, or INPUT=SHAPE");
  add_list("--example", arguments.examples,
           "For an ONNX model whose shapes depend on its data: INPUTS.npz, or INPUT=FILE.npy");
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

void add_store_actions(CLI::App& command, CommonArguments& common, StoreArguments& arguments) {
  constexpr const char* device_help = "Only the records for cpu, cuda or cuda:N (default: all)";
  command.require_subcommand(1);
  add_common_options(command, common, device_help);
  add_store_option(command, common);
  const auto add_action = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& action = *command.add_subcommand(name, help);
    action.callback([&arguments, name] { arguments.action = name; });
    add_common_options(action, common, device_help);
    add_store_option(action, common);
    return action;
  };
  add_action("list", "Show every record");
  add_action("export", "Write all records into one file")
      .add_option("file", arguments.file, "The file to write")
      ->required();
  add_action("import", "Add the records of an exported file")
      .add_option("file", arguments.file, "The file to read")
      ->required();
  CLI::App& prune = add_action("prune", "Remove damaged records, and those unused longest");
  prune.add_option("--max-days", arguments.max_days, "Remove what has gone unused for longer");
  prune.add_option("--max-size", arguments.settings.max_bytes, "The size to keep (default: 512M)")
      ->transform(CLI::Validator(
          [](std::string& text) -> std::string {
            try {
              text = std::to_string(WorkspaceLimit::parse(text).bytes.value());
              return "";
            } catch (const std::exception&) {
              return "got '" + text + "', expected bytes such as 100M";
            }
          },
          "BYTES"));
  add_action("clear", "Remove every record");
}

Settings settings_of(const CommonArguments& arguments) {
  Settings settings;
  Selection& selection = settings.selection;
  if (arguments.select) selection.mode = modes().at(*arguments.select);
  if (arguments.retune) selection.retune = retunings().at(*arguments.retune);
  selection.tuning_seconds = arguments.tuning_seconds;
  selection.pins = {arguments.algorithm, arguments.algorithm, arguments.algorithm,
                    arguments.algorithm};
  selection.strict = arguments.strict;
  if (arguments.workspace_limit)
    settings.workspace_limit = WorkspaceLimit::parse(*arguments.workspace_limit);
  if (arguments.store) settings.store = StoreSettings::parse(*arguments.store);
  return settings;
}

}  // namespace faltung::cli
