// What the window contract costs: each pick's time on random, post-ReLU and hostile data, beside
// the best plain sum's. See docs/performance.md.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <random>

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "engine/engine_context.hpp"
#include "jobs.hpp"
#include "options.hpp"
#include "planner/tune/rotation.hpp"
#include "problem/element.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"

namespace faltung::bench {
namespace {

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
constexpr double sampling_seconds = 0.02;

// An element's value, from a Gaussian one and from its place in memory.
using Shaper = double (*)(double normal, std::size_t at);

struct Data {
  /// For x and dy.
  Shaper image;
  /// For w.
  Shaper filter = [](double normal, std::size_t) { return normal; };
};

const std::map<std::string, Data> kinds{
    {"gaussian", {[](double normal, std::size_t) { return normal; }}},
    {"relu", {[](double normal, std::size_t) { return std::max(normal, 0.0); }}},
    {"nan", {[](double, std::size_t) { return not_a_number; }}},
    {"specks", {[](double normal, std::size_t) { return normal > 3 ? not_a_number : normal; }}},
    {"spikes", {[](double normal, std::size_t) { return normal > 3 ? normal * 1e4 : normal; }}},
    {"silences", {[](double normal, std::size_t at) { return at / 40'000 % 3 == 1 ? 0 : normal; }}},
    {"masked",
     {[](double normal, std::size_t) { return normal; },
      [](double normal, std::size_t at) { return at % 9 < 5 ? normal : 0; }}},
    {"integers",
     {[](double normal, std::size_t) { return std::round(3 * normal); },
      [](double normal, std::size_t) { return std::round(3 * normal); }}}};

// A block of a million values repeats through each input.
void fill(Backend& backend, const TestTensors& test_tensors, const Data& data) {
  static const std::vector<double> normals = [] {
    std::vector<double> values(1'080'007);
    std::ranges::generate(
        values, [generator = std::mt19937(), normal = std::normal_distribution()]() mutable {
          return normal(generator);
        });
    return values;
  }();
  for (const OperandEntry& entry : test_tensors.problem().operands()) {
    if (entry.is_written()) continue;
    const Operand operand = entry.operand;
    const TestTensor& tensor = test_tensors.operand(operand);
    const auto count = static_cast<std::size_t>(reach_of(tensor.desc).end);
    const auto number = static_cast<std::size_t>(operand);
    visit_element(tensor.desc.dtype, [&]<class Element>(Element) {
      std::vector<Element> block(std::min(count, normals.size() - 1000 * number));
      const Shaper shape = operand == Operand::w ? data.filter : data.image;
      for (std::size_t at = 0; at < block.size(); ++at)
        block[at] = narrow_to<Element>(shape(normals[at * (2 * number + 1) % normals.size()], at));
      auto* const first = reinterpret_cast<Element*>(tensor.address());
      backend.copy(first, block.data(), block.size() * sizeof(Element), {});
      for (std::size_t done = block.size(); done < count; done *= 2)
        backend.copy(first + done, first, std::min(done, count - done) * sizeof(Element), {});
    });
  }
}

// The least of at least five samples, since all that disturbs them adds time.
double microseconds_of(Backend& backend, const TestTensors& test_tensors, const Plan& plan,
                       const Data& data) {
  fill(backend, test_tensors, data);
  Rotation rotation(backend, backend, test_tensors);
  rotation.outgrow_cache(16);
  const Memory workspace(backend, plan.candidate().workspace_bytes);
  const std::size_t runs = rotation.size() * (backend.device() == Device::cpu() ? 1 : 2);
  const Replay replay = backend.record([&](Stream stream) {
    for (std::size_t run = 0; run < runs; ++run)
      plan.run_in(workspace.data(), workspace.size(), rotation.next(), stream);
  });
  double least = replay().seconds;
  const auto samples = static_cast<int>(std::clamp(sampling_seconds / least, 4.0, 9.0));
  for (int sample = 0; sample < samples; ++sample) least = std::min(least, replay().seconds);
  return least / double(runs) * 1e6;
}

Problem without_transforms(const Problem& problem) {
  Options options = problem.options();
  options.math.allow_transforms = false;
  return {problem.pass(), operands_of(problem), options};
}

int run(int argc, char** argv) {
  CLI::App app;
  cli::CommonArguments common;
  cli::LayerArguments arguments;
  std::vector<std::string> names{"gaussian", "relu"};
  bool has_plain = false;
  bool only_compiles = false;
  cli::add_common_options(app, common, "cpu or cuda (default: cpu)");
  cli::add_selection_options(app, common);
  cli::add_layer_options(app, arguments);
  app.add_option("--data", names, "The kinds of data")->delimiter(',')->check(CLI::IsMember(kinds));
  app.add_flag("--plain", has_plain, "Also time the pick of allow_transforms=0, on Gaussian data");
  app.add_flag("--compile", only_compiles,
               "Only compile into the store, as several processes can at once");
  CLI11_PARSE(app, argc, argv);

  EngineContext engine_context({.store = {.folder = ""}});
  const cuda::OpenDevice opened = common.device.value_or("cpu") == "cpu"
                                      ? cuda::OpenDevice{cpu::make_backend(), {}}
                                      : cuda::open_device(0, engine_context.store_cache);
  Backend& backend = *opened.backend;
  common.retune = common.retune.value_or("always");
  Engine engine(cli::settings_of(common));
  const std::vector<Layer> layers = cli::load_jobs(arguments, backend.device()).layers;
  std::vector<Problem> problems;
  for (const Layer& layer : layers) {
    problems.push_back(layer.problem);
    if (has_plain) problems.push_back(without_transforms(layer.problem));
  }
  engine.compile(problems, backend.device());
  if (only_compiles) return cli::success;
  fmt::print("layer\tfamily\t{}{}\tpick\n", fmt::join(names, "\t"), has_plain ? "\tplain" : "");
  for (const Layer& layer : layers) {
    const Plan plan = engine.plan(layer.problem, backend.device());
    const TestTensors test_tensors(backend, backend, layer.problem, 0);
    std::string row = cli::label_of(layer) + "\t" + layer.family;
    for (const std::string& name : names)
      row += fmt::format("\t{:.1f}", microseconds_of(backend, test_tensors, plan, kinds.at(name)));
    if (has_plain) {
      const Plan plain = engine.plan(without_transforms(layer.problem), backend.device());
      row += fmt::format("\t{:.1f}",
                         microseconds_of(backend, test_tensors, plain, kinds.at("gaussian")));
    }
    fmt::print("{}\t{}\n", row, to_string(plan.candidate()));
    std::fflush(stdout);
  }
  return cli::success;
}

}  // namespace
}  // namespace faltung::bench

int main(int argc, char** argv) {
  try {
    return faltung::bench::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return faltung::cli::failure;
  }
}
