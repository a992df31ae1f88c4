// What a store keeps when the code changes, on the scripted device.
#include "cpu/cpu.hpp"
#include "runtime/source_version.hpp"
#include "support/scripted_device.hpp"

namespace faltung::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

class VersionTest : public ScriptedTest {
 protected:
  VersionTest() { script = {{"slow", 30}, {"fast", 10}}; }
};

TEST_F(VersionTest, OnlyTheAlgorithmThatChangedIsTimedAgain) {
  call();
  script[0].version = "2";
  script[0].microseconds = 5;
  start();
  EXPECT_EQ(call(), "slow");
  EXPECT_THAT(call_log.runs, ElementsAre(Key("slow")));
  start();
  EXPECT_EQ(call(), "slow");
  EXPECT_EQ(statistics().tunings, 0U);
}

TEST_F(VersionTest, ANewAlgorithmJoinsAndARemovedOneLeaves) {
  call();
  script.push_back({"new", 5});
  start();
  EXPECT_EQ(call(), "new");
  EXPECT_EQ(statistics().candidates_timed, 1U);
  script.pop_back();
  start();
  EXPECT_EQ(call(), "fast");
  EXPECT_EQ(statistics().candidates_timed, 0U);
}

TEST_F(VersionTest, AChangedPickIsCheckedAgainEvenWithoutTiming) {
  call();
  script[1].version = "2";
  script[1].is_wrong = always;
  start();
  EXPECT_EQ(call({.mode = Select::heuristic}), "slow");
  EXPECT_THAT(log(), HasSubstr("barred fast"));
}

TEST_F(VersionTest, ABarEndsWithTheVersionThatEarnedIt) {
  script[1].is_wrong = always;
  EXPECT_EQ(call(), "slow");
  script[1] = {.name = "fast", .microseconds = 10, .version = "2"};
  start();
  EXPECT_EQ(call(), "fast");
}

TEST_F(VersionTest, AnOutdatedTimeOrdersTheCandidatesUntilTheNextRace) {
  call();
  script[1].version = "2";
  start();
  EXPECT_EQ(call({.mode = Select::heuristic}), "fast");
  script[1].microseconds = 50;
  start();
  EXPECT_EQ(call(), "slow");
}

TEST_F(VersionTest, ARewriteFollowsTheVersionOfItsPart) {
  has_rewrites = true;
  script[1].takes = [](const Problem& problem) { return problem.options().padding.after[0] == 0; };
  const Problem cropped = shape(8, "pad=0:-1");
  EXPECT_EQ(call(cropped), "fast");
  script[1].version = "2";
  script[1].microseconds = 50;
  start();
  EXPECT_EQ(call(cropped), "slow");
}

TEST(SourceVersion, CoversTheNamedSourcesAlone) {
  EXPECT_EQ(source_version({"cpu/kernels/gemm."}),
            source_version({"cpu/kernels/gemm.cpp", "cpu/kernels/gemm.hpp"}));
  EXPECT_NE(source_version({"cpu/kernels/gemm."}), source_version({"cpu/kernels/gemm.cpp"}));
  EXPECT_THROW(source_version({"cpu/nothing"}), Error);
  std::set<std::string> versions;
  const Registry registry = cpu::make_registry();
  for (const auto& algorithm : registry) versions.insert(algorithm->version());
  // The three transforms have the same sources, and so have the five split forms with passes.
  EXPECT_EQ(versions.size(), registry.size() - 2 - 4);
}

}  // namespace
}  // namespace faltung::test
