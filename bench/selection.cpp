// Measures how well and how quickly the engine chooses. See docs/performance.md.
#include <fmt/core.h>

#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <map>
#include <random>

#include "jobs.hpp"
#include "report.hpp"

namespace faltung::bench {
namespace {

constexpr const char* usage =
    "usage: faltung_bench_selection start LAYERS [FIELDS]  plan and run, with FALTUNG_STORE\n"
    "       faltung_bench_selection modes LAYERS [FIELDS]  heuristic and tune against exhaustive\n"
    "       faltung_bench_selection sizes LAYER            200 random sizes for a 2-D layer's {}\n";

class GeometricMean {
 public:
  void add(double ratio) {
    logarithms_ += std::log(ratio);
    worst_ = std::max(worst_, ratio);
    ++count_;
  }
  std::string text() const {
    return fmt::format("{:.3f} over {} problems, at worst {:.2f}", std::exp(logarithms_ / count_),
                       count_, worst_);
  }

 private:
  double logarithms_ = 0;
  double worst_ = 0;
  int count_ = 0;
};

// Times each candidate of one problem once, so that equal picks compare as equal.
class Timings {
 public:
  double of(const Plan& plan) {
    double& seconds = seconds_[to_string(plan.candidate())];
    if (seconds == 0) seconds = plan.benchmark();
    return seconds;
  }

 private:
  std::map<std::string, double> seconds_;
};

Engine storeless(const Selection& selection) {
  return Engine({.selection = selection, .store = {.folder = ""}});
}

// Engine::devices would load the libraries, and loading them is part of planning.
Device best_device() {
  try {
    storeless({}).allocate(0, Device::cuda());
    return Device::cuda();
  } catch (const InvalidArgument&) {
    return Device::cpu();
  }
}

void measure_start(const std::vector<Layer>& layers, Device device) {
  Engine engine;
  std::size_t bytes = 0;
  for (const auto& [name, family, problem] : layers) {
    for (const OperandEntry& entry : problem.operands())
      bytes = std::max(bytes, entry.desc.element_count() * size_of(entry.desc.dtype));
  }
  // As in a model, the tensors and the GPU's context exist before the first layer is planned.
  Buffer in = engine.allocate(bytes, device);
  const Buffer out = engine.allocate(bytes, device);
  const Buffer side = engine.allocate(bytes, device);
  std::vector<std::byte> host(bytes);
  in.upload(host.data());

  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  std::vector<Plan> plans;
  plans.reserve(layers.size());
  for (const Layer& layer : layers) plans.push_back(engine.plan(layer.problem, device));
  const std::chrono::duration<double> planning = Clock::now() - start;
  for (const Plan& plan : plans) {
    Tensors tensors;
    for (const OperandEntry& entry : plan.problem().operands()) {
      const Buffer& written = entry.role == Role::output ? out : side;
      tensors.set_address(entry, (entry.is_written() ? written : in).data());
    }
    plan.run(tensors);
  }
  out.download(host.data());
  const Statistics counts = engine.statistics();
  fmt::print("{} problems planned in {:.3f} s and run; {} candidates timed, {} kernels compiled\n",
             plans.size(), planning.count(), counts.candidates_timed, counts.compilations);
}

void measure_modes(const std::vector<Layer>& layers, Device device) {
  constexpr std::array modes{Select::tune, Select::heuristic, Select::exhaustive};
  std::map<Select, Engine> engines;
  std::map<Select, GeometricMean> means;
  for (const Select mode : modes) engines.emplace(mode, storeless({mode, Retune::always}));
  for (const Layer& layer : layers) {
    Timings timings;
    std::map<Select, double> seconds;
    for (const Select mode : modes)
      seconds[mode] = timings.of(engines.at(mode).plan(layer.problem, device));
    const double best = seconds[Select::exhaustive];
    for (const Select mode : modes) means[mode].add(seconds[mode] / best);
    fmt::print("{:<48} {:>10}  tune {:.2f}  heuristic {:.2f}\n", cli::label_of(layer),
               cli::format_seconds(best), seconds[Select::tune] / best,
               seconds[Select::heuristic] / best);
    std::fflush(stdout);
  }
  for (const Select mode : modes) {
    const Statistics counts = engines.at(mode).statistics();
    fmt::print("{}: {}; {} candidates timed, {:.1f} s, {} of workspace\n", to_string(mode),
               means[mode].text(), counts.candidates_timed, counts.selecting_seconds,
               cli::format_bytes(counts.peak_workspace_bytes));
  }
}

void measure_sizes(const std::string& layer, Device device) {
  Engine reusing = storeless({Select::tune});
  Engine tuning = storeless({Select::tune, Retune::always});
  GeometricMean mean;
  std::mt19937 random(1);
  for (int image = 0; image < 200; ++image) {
    const auto height = 32 + random() % 481;
    const auto width = 32 + random() % 481;
    const Problem problem =
        Problem::parse(fmt::format(fmt::runtime(layer), fmt::format("{}x{}", height, width)));
    Timings timings;
    const Plan reused = reusing.plan(problem, device);
    const Plan tuned = tuning.plan(problem, device);
    const bool agree = to_string(reused.candidate()) == to_string(tuned.candidate());
    mean.add(agree ? 1 : timings.of(reused) / timings.of(tuned));
  }
  fmt::print("{} tunings and {:.1f} s, against {} and {:.1f} s; time of the picks {}\n",
             reusing.statistics().tunings, reusing.statistics().selecting_seconds,
             tuning.statistics().tunings, tuning.statistics().selecting_seconds, mean.text());
}

int run(const std::vector<std::string>& words) {
  const bool takes_layers = words.size() >= 2 && (words[0] == "start" || words[0] == "modes");
  if (takes_layers ? words.size() > 3 : words.size() != 2 || words[0] != "sizes") {
    std::fputs(usage, stderr);
    return cli::bad_input;
  }
  const Device device = best_device();
  if (takes_layers) {
    cli::LayerArguments arguments;
    arguments.sources = {words[1]};
    if (words.size() == 3) arguments.fields = words[2];
    const std::vector<Layer> layers = cli::load_jobs(arguments, device).layers;
    (words[0] == "start" ? measure_start : measure_modes)(layers, device);
  } else {
    measure_sizes(words[1], device);
  }
  return cli::success;
}

}  // namespace
}  // namespace faltung::bench

int main(int argc, char** argv) {
  try {
    return faltung::bench::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return faltung::cli::failure;
  }
}
