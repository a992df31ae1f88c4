// Ranks layers by their time over the floor on a GPU, to find those that our kernels serve badly.
// Each runs the config of ours that the cost model ranks first, so that a thousand take minutes.
// Tuning, and NVIDIA's libraries, can only be faster. See docs/performance.md.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "cuda/cuda.hpp"
#include "engine/engine_context.hpp"
#include "jobs.hpp"
#include "options.hpp"
#include "planner/planner.hpp"
#include "planner/verify/checker.hpp"
#include "problem/operands.hpp"
#include "runtime/parallel.hpp"

namespace faltung::bench {
namespace {

constexpr std::uint64_t floors_seed = 1;

struct Row {
  Problem problem;
  std::shared_ptr<References> references = std::make_shared<References>();
  Pick pick = {};
  std::string fault = {};
  double seconds = 0;
  double ratio = 0;
};

// The least of three runs, after the one that is checked.
void measure(Backend& backend, Row& row) {
  const TestTensors tensors(backend, backend, row.problem, floors_seed, row.references);
  const Executable& plan = *row.pick.plan;
  const Memory workspace(backend, plan.workspace_bytes());
  row.fault = Checker(tensors, winner_check, floors_seed).check(plan, workspace.data()).reason;
  const Replay replay =
      backend.record([&](Stream stream) { plan.run(tensors.tensors(), workspace.data(), stream); });
  row.seconds = std::min({replay().seconds, replay().seconds, replay().seconds});
}

void print_distribution(const std::vector<Row>& ranked) {
  double logs = 0;
  for (const Row& row : ranked) logs += std::log(row.ratio);
  const auto above = [&](double share) {
    return ranked.at(std::size_t(share * double(ranked.size()))).ratio;
  };
  fmt::print(
      "{} passes: geometric mean {:.1f}, median {:.1f}, 75% {:.1f}, 90% {:.1f}, 99% {:.1f}, worst "
      "{:.1f}\n",
      ranked.size(), std::exp(logs / double(ranked.size())), above(0.5), above(0.25), above(0.1),
      above(0.01), above(0));
}

int run_floors(int argc, char** argv) {
  CLI::App app;
  cli::LayerArguments arguments;
  double terabytes = 0;
  double teraflops = 0;
  cli::add_layer_options(app, arguments);
  app.add_option("--terabytes", terabytes, "Per second, of the memory")
      ->required()
      ->check(CLI::PositiveNumber);
  app.add_option("--teraflops", teraflops, "Of a matrix product in that type")
      ->required()
      ->check(CLI::PositiveNumber);
  std::string kernels;
  app.add_option("--kernels", kernels, "A folder that keeps compiled kernels for the next run");
  CLI11_PARSE(app, argc, argv);

  EngineContext engine({.store = {.folder = kernels}});
  auto [backend, registry] = cuda::open_device(0, engine.store_cache);
  std::erase_if(registry, [](const auto& one) { return one->is_vendors(); });
  Workspace workspace(*backend, *backend, {});
  const DeviceContext context{*backend, *backend, workspace, engine.telemetry,
                              engine.settings.interrupt};
  Planner planner(context, std::move(registry), engine.store_cache, 64);
  std::vector<Row> rows;
  for (const Layer& layer : cli::load_jobs(arguments, backend->device()).layers)
    rows.push_back({layer.problem});
  for_each_in_parallel(rows.size(), [&](std::size_t index) {
    Row& row = rows[index];
    Request request{.mode = Select::heuristic};
    request.may_run = false;
    row.pick = planner.choose(row.problem, request);
    const Checker computes_references(TestTensors(row.problem, floors_seed, row.references),
                                      winner_check, floors_seed);
  });
  for (Row& row : rows) {
    measure(*backend, row);
    row.ratio = 1e12 * row.seconds /
                std::max(operand_bytes(row.problem) / terabytes, row.problem.flops() / teraflops);
  }
  std::ranges::stable_sort(rows, std::greater(), &Row::ratio);
  fmt::print("over the floor\tmicroseconds\tpredicted\tpick\tproblem\tfault\n");
  for (const Row& row : rows) {
    fmt::print("{:.1f}\t{:.1f}\t{:.1f}\t{}\t{}\t{}\n", row.ratio, row.seconds * 1e6,
               row.pick.record.seconds * 1e6, name_of(row.pick.record), to_string(row.problem),
               row.fault);
  }
  print_distribution(rows);
  return std::ranges::all_of(rows, &std::string::empty, &Row::fault) ? cli::success : cli::failure;
}

}  // namespace
}  // namespace faltung::bench

int main(int argc, char** argv) {
  try {
    return faltung::bench::run_floors(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return faltung::cli::failure;
  }
}
