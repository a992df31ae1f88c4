// How the CPU's speed scales with threads and with the batch. The two sides of each ratio take
// turns in one process, because a shared machine's speed drifts. See docs/performance.md.
#include <fmt/core.h>
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>

#include "cpu/cpu.hpp"
#include "jobs.hpp"
#include "options.hpp"
#include "planner/verify/test_tensors.hpp"
#include "report.hpp"

namespace faltung::bench {
namespace {

constexpr int turns = 21;
constexpr int batch_factor = 10;

// A tuned plan for the threads that OpenMP offers now, with random tensors.
class Runner {
 public:
  explicit Runner(const Problem& problem)
      : plan_(Engine({.store = {.folder = ""}}).plan(problem, Device::cpu())),
        test_tensors_(*backend_, *backend_, problem, 0) {}

  void operator()() const { plan_.run(test_tensors_.tensors()); }
  std::string pick() const { return to_string(plan_.candidate()); }

 private:
  std::unique_ptr<Backend> backend_ = cpu::make_backend();
  Plan plan_;
  TestTensors test_tensors_;
};

// The first run wakes the threads and refills the caches that the other side emptied.
template <class Work>
double seconds_of(const Work& work) {
  work();
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void print_mean(const char* what, const std::vector<double>& ratios) {
  double logarithms = 0;
  for (const double ratio : ratios) logarithms += std::log(ratio);
  const auto [least, most] = std::ranges::minmax(ratios);
  fmt::print("{}: {:.2f}, from {:.2f} to {:.2f}\n", what,
             std::exp(logarithms / static_cast<double>(ratios.size())), least, most);
}

// A copy of the one-thread plan on each core shares nothing, so it shows what the machine allows.
void measure_threads(const std::vector<Layer>& layers) {
  const int threads = omp_get_max_threads();
  std::vector<double> gains;
  std::vector<double> limits;
  std::vector<double> undisturbed;
  for (const Layer& layer : layers) {
    omp_set_num_threads(1);
    std::vector<std::unique_ptr<Runner>> copies(threads);
    for (auto& copy : copies) copy = std::make_unique<Runner>(layer.problem);
    omp_set_num_threads(threads);
    const Runner team(layer.problem);
    const auto run_copies = [&] {
#pragma omp parallel for num_threads(threads)
      for (const auto& copy : copies) (*copy)();
    };
    std::vector<double> lone_times, times, gain, limit;
    for (int turn = 0; turn < turns; ++turn) {
      const double alone = lone_times.emplace_back(seconds_of(*copies[0]));
      times.push_back(seconds_of(team));
      gain.push_back(alone / times.back());
      limit.push_back(threads * alone / seconds_of(run_copies));
    }
    gains.push_back(median(gain));
    limits.push_back(median(limit));
    undisturbed.push_back(std::ranges::min(lone_times) / std::ranges::min(times));
    fmt::print("{:<44} {:>9}  {:.2f}, copies {:.2f}  {}\n", cli::label_of(layer),
               cli::format_seconds(median(times)), gains.back(), limits.back(), team.pick());
  }
  print_mean("Speed over one thread's", gains);
  print_mean("The same for independent copies", limits);
  print_mean("The same for each side's fastest turn", undisturbed);
}

void measure_batch(const std::vector<Layer>& small, const std::vector<Layer>& large) {
  std::vector<double> factors;
  for (std::size_t index = 0; index < small.size(); ++index) {
    const Runner few(small[index].problem);
    const Runner many(large[index].problem);
    std::vector<double> factor(turns);
    for (double& one : factor) one = seconds_of(many) / seconds_of(few);
    factors.push_back(median(factor));
    fmt::print("{:<44} {:>5.1f}  {}\n", cli::label_of(small[index]), factors.back(), many.pick());
  }
  print_mean("Time over that of a tenth of the batch", factors);
}

int run(int argc, char** argv) {
  CLI::App app;
  app.require_subcommand(1);
  cli::LayerArguments arguments;
  CLI::App* threads = app.add_subcommand("threads", "All threads against one");
  CLI::App* batch = app.add_subcommand("batch", "Ten times --batch against --batch");
  for (CLI::App* command : {threads, batch}) cli::add_layer_options(*command, arguments);
  batch->get_option("--batch")->required();
  CLI11_PARSE(app, argc, argv);

  const std::vector<Layer> layers = cli::load_jobs(arguments, Device::cpu()).layers;
  if (threads->parsed()) {
    measure_threads(layers);
  } else {
    arguments.batch = arguments.batch.value_or(1) * batch_factor;
    measure_batch(layers, cli::load_jobs(arguments, Device::cpu()).layers);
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
