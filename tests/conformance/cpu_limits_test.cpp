// What the CPU's algorithms promise besides the right numbers.
#include <fmt/core.h>
#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "conformance/harness.hpp"
#include "cpu/cpu.hpp"
#include "planner/verify/checker.hpp"
#include "runtime/memory.hpp"
#include "support/named_algorithm.hpp"

namespace faltung::test {
namespace {

constexpr std::array convolution_passes{"forward", "backward_data", "backward_filter"};

// For packed f32 tensors.
class HostRun {
 public:
  explicit HostRun(const Problem& problem)
      : x(random_values(problem.x())),
        w(random_values(problem.w())),
        dy(random_values(problem.y())),
        problem_(problem) {}

  std::vector<float> result_of(const Executable& plan) const {
    std::vector<float> out(problem_.output().element_count());
    const Memory workspace(*backend_, plan.workspace_bytes());
    plan.run({x.data(), w.data(), dy.data(), nullptr, out.data()}, workspace.data(), {});
    return out;
  }

  /// Calls `check(plan)` for each config, with that of `simple` first.
  template <class Check>
  void for_each_plan(const Check& check) const {
    Registry registry = cpu::make_registry();
    std::ranges::partition(registry, [](const auto& one) { return one->name() == "simple"; });
    for (const auto& algorithm : registry) {
      for (const Config& config : algorithm->offer(problem_).configs) {
        SCOPED_TRACE(
            fmt::format("{}:{} on {}", algorithm->name(), config.name, to_string(problem_)));
        check(*algorithm->plan(problem_, config, {}));
      }
    }
  }

  std::vector<float> x;
  std::vector<float> w;
  std::vector<float> dy;

 private:
  static std::vector<float> random_values(const TensorDesc& desc) {
    std::vector<float> values(desc.element_count());
    std::mt19937 random(values.size());
    std::ranges::generate(values, [&] { return std::uniform_real_distribution(-1.0F)(random); });
    return values;
  }

  Problem problem_;
  std::unique_ptr<Backend> backend_ = cpu::make_backend();
};

TEST(CpuConformance, APlanGivesTheSameBitsOnFewerThreads) {
  const int usual = omp_get_max_threads();
  for (const char* layer : {"x=4x16x20x20 w=16x16x3x3 pad=1", "x=4x32x400 w=32x1x21 groups=32"}) {
    for (const char* pass : convolution_passes) {
      const HostRun run(Problem::parse(fmt::format("{} {}", pass, layer)));
      omp_set_num_threads(4);
      run.for_each_plan([&](const Executable& plan) {
        const std::vector<float> expected = run.result_of(plan);
        omp_set_num_threads(1);
        EXPECT_EQ(run.result_of(plan), expected);
        omp_set_num_threads(4);
      });
    }
  }
  omp_set_num_threads(usual);
}

TEST(CpuConformance, HugeStepsOverTinyTensors) {
  const auto backend = cpu::make_backend();
  Harness harness(*backend, cpu::make_registry());
  for (const char* layer :
       {"x=2x4x5x5 w=4x4x3x3 stride=2000000000 pad=2000000000",
        "x=2x4x5x5 w=4x1x3x3 groups=4 dilation=1000000000 pad=1000000000",
        "x=1x4x3x3x3 w=4x1x3x3x3 groups=4 dilation=1000000000 stride=1000000000 pad=2000000000",
        "x=1x4x9 w=4x1x7 groups=4 dilation=300000000 pad=900000000",
        "x=2x4x5x5 w=4x1x1x1 groups=4 stride=2147483647", "x=1x3x4x4 w=1x3x41x41 pad=40"}) {
    for (const char* pass : convolution_passes) {
      harness.check(Problem::parse(fmt::format("{} {}", pass, layer)), 0);
    }
  }
  EXPECT_GT(harness.runs_of("direct"), 0);
}

// Lengths at which a plain chain of additions would use up half the bound or more, and one at the
// limit of `depthwise`.
TEST(CpuConformance, LongSumsStayWellWithinTheBound) {
  const auto backend = cpu::make_backend();
  for (const char* text : {"backward_filter x=1x1x16777216 w=1x1x16",
                           "forward x=1x8x383x383 w=8x1x380x380 groups=8 layout=nhwc",
                           "forward x=1x8x16399 w=8x1x16384 groups=8 layout=nhwc",
                           "forward x=1x1280x9x9 w=8x1280x5x5 layout=nhwc",
                           "forward x=1x16000x32x32 w=1x16000x29x29"}) {
    const Problem problem = Problem::parse(text);
    const TestTensors test_tensors(*backend, *backend, problem, 0);
    const Checker checker(test_tensors, winner_check, 0);
    int checked = 0;
    for (const auto& algorithm : cpu::make_registry()) {
      const Offer offer = algorithm->offer(problem);
      if (offer.configs.empty() || algorithm->name() == "simple") continue;
      // A rewrite leaves its sums to the others.
      if (!offer.configs.front().parts.empty()) continue;
      const ExecutablePtr plan = algorithm->plan(problem, offer.configs.front(), {});
      const Memory workspace(*backend, plan->workspace_bytes());
      const Verdict verdict = checker.check(*plan, workspace.data());
      EXPECT_EQ(verdict.reason, "") << algorithm->name() << " on " << text;
      EXPECT_LT(verdict.error, 4e-6) << algorithm->name() << " on " << text;
      ++checked;
    }
    EXPECT_GT(checked, 0) << text;
  }
}

TEST(CpuConformance, TapsInThePaddingDoNotCountTowardsTheLengthOfASum) {
  const Registry registry = cpu::make_registry();
  for (const auto& [name, text] : std::vector<std::array<std::string, 2>>{
           {"direct", "forward x=3x256x16x16 w=1x256x209x209 pad=208"},
           {"depthwise", "forward x=1x8x16x16 w=8x1x209x209 pad=208 groups=8"}}) {
    const Algorithm& algorithm = named(registry, name);
    EXPECT_EQ(algorithm.offer(Problem::parse(text)).refusal, "") << text;
  }
}

void expect_modest_workspace(const Problem& problem) {
  for (const double cache_bytes : {256 << 10, 768 << 10}) {
    for (const auto& algorithm : cpu::make_registry(cache_bytes)) {
      for (const Config& config : algorithm->offer(problem).configs) {
        EXPECT_LT(algorithm->plan(problem, config, {})->workspace_bytes(), 32 << 20)
            << algorithm->name() << ":" << config.name << " on " << problem;
      }
    }
  }
}

TEST(CpuConformance, WorkspaceStaysModestAtAnyBatch) {
  const int usual = omp_get_max_threads();
  omp_set_num_threads(2);
  for (const char* layer :
       {"256x4096 w=256x1x1024 pad=1023:0 groups=256", "64x56x56 w=64x64x3x3 pad=1"}) {
    for (const char* pass : convolution_passes) {
      for (const int batch : {1, 100}) {
        expect_modest_workspace(Problem::parse(fmt::format("{} x={}x{}", pass, batch, layer)));
      }
    }
  }
  omp_set_num_threads(usual);
}

}  // namespace
}  // namespace faltung::test
