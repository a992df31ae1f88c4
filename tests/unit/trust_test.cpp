// What the planner does not rely on: an unchecked vendor kernel, the verdict of an older check, and
// times that other work disturbed.
#include "support/expectations.hpp"
#include "support/scripted_device.hpp"

namespace faltung::test {
namespace {

using testing::HasSubstr;

class TrustTest : public ScriptedTest {
 protected:
  std::string capture(const Problem& problem) {
    backend->begin_capture(stream_number(1));
    std::string ran = call(problem, {}, stream_number(1));
    backend->end_capture();
    return ran;
  }
};

TEST_F(TrustTest, AGraphGetsAVendorsKernelOnlyWhereItHasPassed) {
  script = {{"vendor", 10}, {"ours", 30}};
  start();
  EXPECT_EQ(capture(shape(8)), "ours");
  EXPECT_EQ(call(shape(8)), "vendor");
  EXPECT_EQ(capture(shape(8)), "vendor");
  EXPECT_EQ(capture(shape(9)), "ours");
  start();
  EXPECT_EQ(capture(shape(8)), "vendor");
}

TEST_F(TrustTest, ARewriteDoesNotHideAnUncheckedVendorsKernel) {
  has_rewrites = true;
  const auto is_even = [](const Problem& p) { return p.options().padding.after[0] == 0; };
  script = {{.name = "vendor", .takes = is_even}, {.name = "ours", .takes = is_even}};
  start();
  EXPECT_EQ(capture(shape(8, "pad=0:-1")), "ours");
}

TEST_F(TrustTest, WithoutMemoryForTheCheckOurKernelRuns) {
  script = {{"vendor", 10}, {"ours", 30}};
  start();
  backend->largest_block = 5000;
  EXPECT_EQ(call(shape(500, "", 8)), "ours");
  EXPECT_EQ(call(shape(500, "", 2)), "vendor");
}

TEST_F(TrustTest, AVendorsKernelAloneIsAnErrorUnderCapture) {
  script = {{"vendor", 10}};
  start();
  EXPECT_THAT([&] { capture(shape(8)); },
              testing::ThrowsMessage<Error>(HasSubstr("it has not passed the check")));
  EXPECT_TRUE(call_log.runs.empty());
}

TEST_F(TrustTest, ANamedCandidateIsCheckedToo) {
  script = {{"right", 10}, {.name = "wrong", .microseconds = 20, .is_wrong = always}};
  const std::vector<Candidate> found = find();
  ASSERT_EQ(found.at(1).algorithm, "wrong");
  EXPECT_THAT([&] { device->plan_cache.for_candidate(shape(8), *overlay({}), found[1]); },
              testing::ThrowsMessage<Error>(HasSubstr("failed the check")));
}

TEST_F(TrustTest, APickThatAnOlderCheckPassedIsCheckedOnceMore) {
  settings.store.read_only = {std::string(FALTUNG_FIXTURES) + "/store-v1"};
  script = {{"favoured", 1}, {"vendor:half", 90, 4096}, {"spare", 80}};
  start();
  EXPECT_EQ(capture(shape(8)), "spare");
  EXPECT_EQ(call(), "vendor:half");
  EXPECT_GT(call_log.runs["vendor:half"], 1);
  start();
  EXPECT_EQ(call(), "vendor:half");
  EXPECT_EQ(call_log.runs["vendor:half"], 1);
}

TEST_F(TrustTest, APickThatOnlyAnOlderCheckPassesIsBarred) {
  settings.store.read_only = {std::string(FALTUNG_FIXTURES) + "/store-v1"};
  script = {{"favoured", 90}, {.name = "vendor:half", .is_wrong = always}, {"spare", 80}};
  EXPECT_EQ(call(), "spare");
  EXPECT_EQ(statistics().barred, 1U);
  start();
  EXPECT_EQ(call(), "spare");
  EXPECT_FALSE(call_log.runs.contains("vendor:half"));
}

class BusyDeviceTest : public ScriptedTest {
 protected:
  BusyDeviceTest() {
    script = {{"slow", 2700}, {.name = "fast", .microseconds = 100, .delay_microseconds = 4000}};
  }
};

TEST_F(BusyDeviceTest, TheNextProcessTimesTheDisturbedCandidateAgain) {
  EXPECT_EQ(call(), "slow");
  EXPECT_THAT(log(), HasSubstr("the device was busy"));
  script[1].delay_microseconds = 0;
  start();
  EXPECT_EQ(call(), "fast");
  start();
  EXPECT_EQ(call(), "fast");
  EXPECT_EQ(statistics().tunings, 0U);
}

TEST_F(BusyDeviceTest, AProcessTriesAgainEverMoreRarely) {
  for (int calls = 0; calls < 1000; ++calls) call();
  EXPECT_EQ(statistics().tunings, 3U);
}

TEST_F(BusyDeviceTest, ADelayThatCannotChangeThePickIsNoReasonToTimeAgain) {
  script[1].microseconds = 9000;
  EXPECT_EQ(call(), "slow");
  start();
  EXPECT_EQ(call(), "slow");
  EXPECT_EQ(statistics().tunings, 0U);
}

TEST_F(BusyDeviceTest, SamplesThatDisagreeAreDisturbedThoughTheDeviceReportsNothing) {
  script[1] = {
      .name = "fast", .microseconds = 1000, .noise = [](int run) { return run == 1 ? 4 : 9; }};
  EXPECT_EQ(call(), "slow");
  script[1].noise = [](int) { return 1; };
  start();
  EXPECT_EQ(call(), "fast");
}

}  // namespace
}  // namespace faltung::test
