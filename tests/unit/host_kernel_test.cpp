// The kernel of a framework that embeds the engine, on the scripted device's clock.
#include <gmock/gmock.h>

#include "cpu/algorithms/algorithms.hpp"
#include "support/scripted_device.hpp"

namespace faltung::test {
namespace {

using testing::HasSubstr;

class HostKernelTest : public ScriptedTest {
 protected:
  HostKernelTest() { script = {{.name = "own", .microseconds = 100}}; }

  Selection with_host(double microseconds, float error = 0, const std::string& name = "one") {
    const auto bind = [=, this](const Problem& bound, const Tensors& tensors, Device, bool) {
      if (microseconds < 0) throw Error("it has no such layer");
      return [=, this, plan = cpu::make_simple()->plan(bound, {}, {})](Stream stream) {
        plan->run(tensors, nullptr, stream);
        *static_cast<float*>(tensors.out) += error;
        ScriptedBackend::spend(microseconds * 1e-6);
        ++host_runs;
        const std::span x(static_cast<const float*>(tensors.x), bound.x().element_count());
        had_negative_x.push_back(std::ranges::min(x) < 0);
      };
    };
    return {.host = std::make_shared<HostKernel>(HostKernel{name, bind})};
  }

  ChoicePtr choice_for(const Selection& selection, const std::string& text = "x=4x1x8 w=1x1x3") {
    return device->plan_cache.for_plan(Problem::parse(text), overlay(selection), {});
  }

  static Candidate rival_of(const ChoicePtr& choice) { return choice->rival.value_or(Candidate()); }

  int host_runs = 0;
  std::vector<bool> had_negative_x;
};

TEST_F(HostKernelTest, TheFasterOneRunsAndTheOtherIsItsRival) {
  start();
  const ChoicePtr own = choice_for(with_host(150, 0, "slow"));
  EXPECT_EQ(own->candidate.algorithm, "own");
  EXPECT_NEAR(rival_of(own).seconds.value_or(0), 150e-6, 1e-9);

  const ChoicePtr host = choice_for(with_host(50, 0, "fast"));
  EXPECT_EQ(host->candidate.algorithm, "host");
  EXPECT_EQ(rival_of(host).algorithm, "own");
  const std::vector<float> ones(32, 1);
  std::vector<float> y(24);
  host_runs = 0;
  device->run(Problem::parse("x=4x1x8 w=1x1x3"), *host,
              {.x = ones.data(), .w = ones.data(), .out = y.data()}, {});
  EXPECT_THAT(y, testing::Each(3));
  EXPECT_EQ(host_runs, 1);
}

TEST_F(HostKernelTest, OursHasToRepayTheHostsTimeForItsLaunches) {
  script.front().noise = [](int) {
    ScriptedBackend::spend_queueing(8e-6);
    return 1.0;
  };
  start();
  EXPECT_EQ(choice_for(with_host(105, 0, "close"))->candidate.algorithm, "host");
  EXPECT_EQ(choice_for(with_host(110, 0, "far"))->candidate.algorithm, "own");
}

TEST_F(HostKernelTest, ItHasToPassTheCheck) {
  start();
  const ChoicePtr choice = choice_for(with_host(50, 1));
  EXPECT_EQ(choice->candidate.algorithm, "own");
  EXPECT_THAT(rival_of(choice).reason, HasSubstr("failed the check"));
  EXPECT_NEAR(rival_of(choice).seconds.value_or(0), 50e-6, 1e-9);
}

TEST_F(HostKernelTest, ACpuTimesAfterAReluAndChecksWithBothSigns) {
  start();
  choice_for(with_host(150, 0, "only timed"));
  EXPECT_THAT(had_negative_x,
              testing::AllOf(testing::Not(testing::IsEmpty()), testing::Each(false)));
  choice_for(with_host(50, 0, "also checked"), "x=4x1x80 w=1x1x3");
  EXPECT_THAT(had_negative_x, testing::Contains(true));
}

TEST_F(HostKernelTest, ItsErrorLeavesTheEnginesPick) {
  start();
  const ChoicePtr choice = choice_for(with_host(-1));
  EXPECT_EQ(choice->candidate.algorithm, "own");
  EXPECT_EQ(rival_of(choice).reason, "it has no such layer");
}

TEST_F(HostKernelTest, TheStoreServesTheSameHostAtTheSameAndANearSize) {
  start();
  choice_for(with_host(50));
  start();
  host_runs = 0;
  EXPECT_EQ(choice_for(with_host(50))->candidate.algorithm, "host");
  EXPECT_EQ(choice_for(with_host(50), "x=5x1x8 w=1x1x3")->candidate.algorithm, "host");
  EXPECT_EQ(host_runs, 0);
  EXPECT_EQ(choice_for(with_host(150, 0, "next release"))->candidate.algorithm, "own");
}

TEST_F(HostKernelTest, ItStaysOutOfPinsHeuristicsAndDeterministicProblems) {
  start();
  Selection pinned = with_host(50);
  pinned.pins.forward = "own";
  Selection untimed = with_host(50);
  untimed.mode = Select::heuristic;
  for (const ChoicePtr& choice : {choice_for(pinned), choice_for(untimed),
                                  choice_for(with_host(50), "x=4x1x8 w=1x1x3 deterministic=1")})
    EXPECT_EQ(choice->candidate.algorithm, "own");
  EXPECT_EQ(host_runs, 0);
}

TEST_F(HostKernelTest, FindListsItByItsTime) {
  script.push_back({.name = "other", .microseconds = 200});
  start();
  std::vector<std::string> names;
  for (const Candidate& one :
       device->plan_cache.list(Problem::parse("x=4x1x8 w=1x1x3"), overlay(with_host(150))))
    names.push_back(one.algorithm);
  EXPECT_THAT(names, testing::ElementsAre("own", "host", "other"));
}

}  // namespace
}  // namespace faltung::test
