// The default mode on a device where planning is slow: other threads compile, and calls time.
#include <sys/wait.h>
#include <unistd.h>

#include <barrier>
#include <future>
#include <thread>

#include "runtime/background.hpp"
#include "runtime/thread_flag.hpp"
#include "support/scripted_device.hpp"

namespace {
bool is_forked_child = false;
}  // namespace

// LeakSanitizer asks it. A child has lost the threads that hold memory, and OpenMP's own state.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" int __lsan_is_turned_off() { return is_forked_child ? 1 : 0; }

namespace faltung::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

void pause_briefly() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

class BackgroundTest : public ScriptedTest {
 protected:
  // The cost model has them the wrong way round. Even and odd widths have kernels of their own.
  BackgroundTest() {
    for (const auto& [name, microseconds] : {std::pair("likely", 3000), {"fast", 2000}}) {
      script.push_back({.name = name,
                        .microseconds = double(microseconds),
                        .kernels = {name},
                        .variant = [](const Problem& problem) { return problem.x().shape[2] % 2; },
                        .while_compiling = [this] { compile(); }});
    }
    plans_slowly = true;
  }
  ~BackgroundTest() override { device.reset(); }

  void compile() {
    if (background_stop() == nullptr) ++compiled_by_callers;
    ++compiling;
    while (holds_compiler && background_stop() != nullptr) {
      stop_background_if_asked();
      pause_briefly();
    }
  }

  void start_deferring() {
    start();
    backend->largest_race = WorkSize{infinity, infinity};
  }

  std::string step(const Problem& problem = shape(8)) {
    ScriptedBackend::spend(0.02);
    pause_briefly();
    return call(problem, host);
  }

  void step_until(const std::function<bool()>& holds, const Problem& problem = shape(8)) {
    for (int steps = 0; steps < 100'000; ++steps) {
      step(problem);
      if (holds()) return;
    }
    FAIL() << "it never held:\n" << log();
  }

  void step_until_tuned(const Problem& problem = shape(8)) {
    step_until([&] { return pending() == 0; }, problem);
  }

  Selection host = with_host(4000);
  std::atomic<bool> holds_compiler = false;
  std::atomic<int> compiling = 0;
  std::atomic<int> compiled_by_callers = 0;
};

TEST_F(BackgroundTest, CallsGoOnWhileTheCompilerTakesItsTime) {
  holds_compiler = true;
  start_deferring();
  step_until([&] { return compiling > 0; });
  for (int steps = 0; steps < 50; ++steps) EXPECT_EQ(step(), "host");
  holds_compiler = false;
  step_until_tuned();
  EXPECT_EQ(step(), "fast");
  EXPECT_EQ(compiled_by_callers, 0);
}

TEST_F(BackgroundTest, OnlyAModeThatBlocksMayCaptureAGraph) {
  std::atomic<int> captures = 0;
  script.front().is_offered = [&](const Problem&) {
    captures += MayCapture::holds() ? 1 : 0;
    return true;
  };
  start_deferring();
  step_until_tuned();
  device->plan_cache.for_plan(shape(800), overlay({}), {});
  EXPECT_EQ(captures + backend->graphs, 0);
  device->plan_cache.for_plan(shape(80'000), overlay({.mode = Select::tune}), {});
  EXPECT_GT(captures, 0);
  device.reset();
}

TEST_F(BackgroundTest, AProblemIsTimedOnTheThreadThatCallsItUnlessThatIsGone) {
  std::map<std::int64_t, std::set<std::thread::id>> threads_by_width;
  host.host = std::make_shared<HostKernel>(
      HostKernel{"host", [&, bind = host.host->bind](const Problem& problem, const auto&... more) {
                   threads_by_width[problem.x().shape[2]].insert(std::this_thread::get_id());
                   return bind(problem, more...);
                 }});
  start_deferring();
  // Each thread has a scripted clock of its own.
  double clock = backend->now();
  const auto step_in_turn = [&](int width) {
    ScriptedBackend::spend(clock - backend->now());
    step(shape(width));
    clock = backend->now();
  };
  std::atomic<bool> is_tuned = false;
  std::barrier turn(2);
  std::jthread other([&] {
    for (turn.arrive_and_wait(); !is_tuned; turn.arrive_and_wait()) {
      step_in_turn(800);
      turn.arrive_and_wait();
    }
  });
  const std::thread::id others = other.get_id();
  for (int steps = 0; steps < 100'000 && (steps == 0 || pending() > 0); ++steps) {
    step_in_turn(8);
    turn.arrive_and_wait();
    turn.arrive_and_wait();
  }
  is_tuned = true;
  turn.arrive_and_wait();
  other.join();
  EXPECT_THAT(threads_by_width[8], ElementsAre(std::this_thread::get_id()));
  EXPECT_THAT(threads_by_width[800], ElementsAre(others));

  // The longer problem's steps come first, and must not hold up the other's.
  std::jthread([&] {
    for (int steps = 0; steps < 20; ++steps) step_in_turn(80'000);
  }).join();
  step_in_turn(80);
  step_until([&] { return step(shape(80)) == "fast" && pending() <= 1; }, shape(80));
}

TEST_F(BackgroundTest, TheLikeliestWinnerRunsBeforeAnyOtherIsCompiled) {
  script.back().while_compiling = [this] {
    holds_compiler = true;
    compile();
  };
  start_deferring();
  step_until([&] { return step() == "likely"; });
  EXPECT_EQ(pending(), 1U);
  start_deferring();
  EXPECT_EQ(step(), "likely");
  EXPECT_EQ(pending(), 1U);
  EXPECT_EQ(call({.mode = Select::heuristic}), "likely");
  EXPECT_THAT(log(), HasSubstr("by the cost model"));
}

TEST_F(BackgroundTest, TheFirstRoundTriesTheShippedWinnerOfTheMostSimilarLayer) {
  const auto line = [](const char* problem, const char* winner) {
    return encode(Ranking{{{}, problem, {1}}, Select::tune, {{winner}}});
  };
  const std::array lines{line("x=2x1x12 w=3x1x3", "fast"), line("x=2x64x8 w=64x64x3", "likely"),
                         line("x=2x1x8 w=1x1x3 stride=2", "likely")};
  for (const std::string& one : lines) shipped.push_back(one.c_str());
  script.front().while_compiling = [this] {
    holds_compiler = true;
    compile();
  };
  start_deferring();
  step_until([&] { return step() == "fast"; });
  EXPECT_THAT(call_log.stored, ElementsAre("fast for 0"));
}

TEST_F(BackgroundTest, AStreamOfSizesGetsTheConfigWithTheFewestKernelsAndNoRace) {
  host = with_host(1000);
  script.back().variant = [](const Problem& problem) { return problem.x().shape[2] / 100'000; };
  start_deferring();
  for (int width = 8; step(shape(width)) != "fast";) ASSERT_LT(++width, 20'000);
  EXPECT_THAT(call_log.stored, ElementsAre("fast for 0"));
  EXPECT_EQ(statistics().candidates_timed, 0U);
  start_deferring();
  for (int width = 3; width < 3000; width += 37) EXPECT_EQ(step(shape(width)), "fast");
  EXPECT_EQ(step(shape(100'000)), "host");
  // The host is faster once it has planned.
  step_until([&] { return step(shape(3)) == "host"; }, shape(3));
}

TEST_F(BackgroundTest, AConfigThatHasFailedOnOneSizeIsTrustedOnNone) {
  script.back().is_wrong = [](const Problem& problem) { return problem.x().shape[2] >= 800; };
  script.back().likely_microseconds = 50;
  script.front().microseconds = 2100;
  start_deferring();
  step_until_tuned();
  EXPECT_EQ(step(shape(80)), "fast");
  device->plan_cache.for_plan(shape(800), overlay({}), {});
  EXPECT_EQ(step(shape(8000)), "likely");
}

TEST_F(BackgroundTest, OnlyTheProgramsThreadRunsPlansAndCallbacksAndNoMemoryIsHeld) {
  std::set<std::thread::id> threads;
  const auto note = [&] { threads.insert(std::this_thread::get_id()); };
  settings.interrupt = [&] { return note(), false; };
  settings.allocator = {
      [&](std::size_t bytes, Device, Stream on) { return note(), backend->allocate(bytes, on); },
      [&](void* memory, Device) { backend->release(memory); }};
  settings.allocator.cached_bytes = [&](Device) { return note(), std::size_t{0}; };
  start_deferring();
  step_until([&] {
    EXPECT_EQ(backend->used(), 0U);
    return pending() == 0;
  });
  EXPECT_THAT(threads, ElementsAre(std::this_thread::get_id()));
  EXPECT_EQ(call_log.running_threads, threads);
  EXPECT_THAT(log(), HasSubstr("by timing 2 of 2 candidates"));
}

TEST_F(BackgroundTest, TheHostKeepsALayerThatItWinsAndAWrongWinnerNeverRuns) {
  script.front().is_wrong = always;
  host = with_host(1000);
  start_deferring();
  step_until([&] {
    EXPECT_EQ(step(), "host");
    return pending() == 0;
  });
  EXPECT_EQ(statistics().barred, 1U);
}

TEST_F(BackgroundTest, WithoutAHostTheVendorsChoiceIsCheckedAndRunsMeanwhile) {
  host = {};
  script.push_back({.name = "vendor:wrong", .microseconds = 5000, .is_wrong = always});
  script.push_back({.name = "vendor:right", .microseconds = 5000});
  start_deferring();
  EXPECT_EQ(step(), "vendor:right");
  EXPECT_EQ(compiling, 0);
  step_until_tuned();
  EXPECT_EQ(step(), "fast");
}

TEST_F(BackgroundTest, WithoutAnythingReadyTheFirstCallCompiles) {
  host = {};
  start_deferring();
  EXPECT_EQ(step(), "likely");
  EXPECT_EQ(compiled_by_callers, 1);
}

TEST_F(BackgroundTest, APickIsTrustedOnTheSizesThatHaveKernelsItHasPassedWith) {
  script.back().is_offered = [](const Problem& problem) { return problem.x().shape[2] == 8; };
  start_deferring();
  step_until_tuned();
  const std::uint64_t timed = statistics().candidates_timed;
  EXPECT_EQ(step(shape(10)), "fast");
  EXPECT_EQ(pending(), 0U);
  call_log.stored.insert("fast for 1");
  EXPECT_EQ(step(shape(9)), "host");
  wait();
  EXPECT_EQ(statistics().candidates_timed, timed);
  start_deferring();
  EXPECT_EQ(step(shape(11)), "fast");
  EXPECT_EQ(pending(), 0U);
}

TEST_F(BackgroundTest, AVendorsPickIsCheckedOnEachSizeThatStays) {
  script.push_back({.name = "vendor", .microseconds = 1000, .is_wrong = [](const Problem& problem) {
                      return problem.x().shape[2] == 10;
                    }});
  start_deferring();
  step_until_tuned();
  EXPECT_EQ(step(), "vendor");
  for (const auto& [width, winner] : {std::pair(9, "vendor"), {10, "fast"}}) {
    EXPECT_NE(step(shape(width)), "vendor");
    step_until_tuned(shape(width));
    EXPECT_EQ(step(shape(width)), winner);
  }
}

TEST_F(BackgroundTest, ARewriteAndItsPartAreTunedAndRecalled) {
  has_rewrites = true;
  for (ScriptedConfig& config : script) {
    config.takes = [](const Problem& problem) {
      return problem.options().activation == Activation::none;
    };
  }
  host = {};
  start_deferring();
  step_until_tuned(shape(8, "activation=relu"));
  EXPECT_EQ(step(shape(8, "activation=relu")), "fast");
  start_deferring();
  EXPECT_EQ(step(shape(10, "activation=relu")), "fast");
  EXPECT_EQ(pending(), 0U);
}

TEST_F(BackgroundTest, ACaptureAfterOneCallGetsTheTunedPickWithoutTheCallersMemory) {
  int allocations = 0;
  settings.allocator = {[&](std::size_t bytes, Device, Stream on) {
                          return ++allocations, backend->allocate(bytes, on);
                        },
                        [&](void* memory, Device) { backend->release(memory); }};
  start_deferring();
  for (const int width : {8, 800}) EXPECT_EQ(step(shape(width)), "host");
  backend->begin_capture(stream_number(1));
  for (const int width : {8, 800}) EXPECT_EQ(call(shape(width), host, stream_number(1)), "fast");
  backend->end_capture();
  EXPECT_EQ(allocations, 0);
}

TEST_F(BackgroundTest, NorDoesACaptureTakeItToCheckAVendorsKernelInThePlaceOfAHost) {
  script.push_back({.name = "vendor", .microseconds = 4000});
  int allocations = 0;
  settings.allocator = {[&](std::size_t bytes, Device, Stream on) {
                          return ++allocations, backend->allocate(bytes, on);
                        },
                        [&](void* memory, Device) { backend->release(memory); }};
  host = {};
  start_deferring();
  for (const int width : {8, 10, 800, 802}) EXPECT_EQ(step(shape(width)), "vendor");
  allocations = 0;
  backend->begin_capture(stream_number(1));
  for (const int width : {8, 10, 800, 802})
    EXPECT_EQ(call(shape(width), host, stream_number(1)), "fast");
  backend->end_capture();
  EXPECT_EQ(allocations, 0);
}

TEST_F(BackgroundTest, WaitingTunesAllAndAnInterruptLosesNothing) {
  bool is_asked_to_stop = true;
  settings.interrupt = [&] { return is_asked_to_stop && statistics().candidates_timed > 0; };
  start_deferring();
  for (const int width : {8, 9, 800}) call(shape(width), host);
  EXPECT_THROW(wait(), Interrupted);
  is_asked_to_stop = false;
  wait();
  EXPECT_EQ(pending(), 0U);
  for (const int width : {8, 9, 800}) EXPECT_EQ(step(shape(width)), "fast");
  EXPECT_EQ(statistics().tunings, 2U);
}

TEST_F(BackgroundTest, ThreadsCallWaitAndResetSideBySide) {
  start_deferring();
  const auto work = [&](int number) {
    for (int steps = 0; steps < 150; ++steps) {
      step(shape((8 << (2 * (steps % 3))) + number));
      if (number == 0 && steps % 60 == 59) wait();
      if (number == 1 && steps == 40) device->reset();
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int number = 0; number < 4; ++number) threads.emplace_back(work, number);
  }
  for (const int width : {8, 32, 128}) {
    step(shape(width));
    wait();
    EXPECT_EQ(step(shape(width)), "fast");
  }
}

TEST_F(BackgroundTest, AForkedChildAndAnExitInMidCompileEndAtOnce) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto leave = [&] {
    alarm(60);
    holds_compiler = true;
    start_deferring();
    step_until([&] { return compiling > 0; });
    int status = -1;
    const pid_t child = fork();
    is_forked_child = child == 0;
    if (is_forked_child) std::exit(0);
    waitpid(child, &status, 0);
    std::filesystem::remove_all(folder.path());
    std::exit(status == 0 ? 7 : 1);
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(7), "");
}

TEST(KernelClaim, HoldsOthersUpUntilItEnds) {
  const ScratchFolder folder;
  EngineContext first({.store = {.folder = folder.path()}});
  EngineContext second({.store = {.folder = folder.path()}});
  const KernelKey key{"compiler", "name", "source"};
  std::shared_ptr<void> claim = first.store_cache.claim(key);
  EXPECT_TRUE(second.store_cache.claim({"compiler", "name", "another source"}));
  auto found = std::async(std::launch::async, [&] {
    const std::shared_ptr<void> next = second.store_cache.claim(key);
    return second.store_cache.find(key);
  });
  EXPECT_EQ(found.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  first.store_cache.keep(key, "binary");
  claim = nullptr;
  EXPECT_EQ(found.get(), "binary");
  EXPECT_EQ(StoreTier(folder.path()).items().size(), 1U);
}

}  // namespace
}  // namespace faltung::test
