// Threads that need choices at the same time, on the scripted device.
#include <future>
#include <thread>

#include "support/scripted_device.hpp"

namespace faltung::test {
namespace {

thread_local std::function<void()> on_compiling;

class ConcurrencyTest : public ScriptedTest {
 protected:
  ConcurrencyTest() {
    script = {{.name = "only", .while_compiling = [] {
                 if (on_compiling) std::exchange(on_compiling, {})();
               }}};
  }

  /// Whether `other` ends on another thread while this one is in the middle of a compilation.
  bool ends_meanwhile(const std::function<void()>& other) {
    std::future<void> ended;
    bool has_ended = false;
    on_compiling = [&] {
      ended = std::async(std::launch::async, other);
      has_ended = ended.wait_for(std::chrono::minutes(1)) == std::future_status::ready;
    };
    call();
    return has_ended;
  }
};

TEST_F(ConcurrencyTest, AnotherLayerIsTunedWhileOneCompiles) {
  script[0].kernels = {"kernel"};
  start();
  EXPECT_TRUE(ends_meanwhile([&] { call(shape(8, "stride=2")); }));
  EXPECT_EQ(statistics().tunings, 2U);
}

TEST_F(ConcurrencyTest, AnotherLayerIsTunedWhileARacePlansItsCandidates) {
  start();
  EXPECT_TRUE(ends_meanwhile([&] { call(shape(8, "stride=2")); }));
  EXPECT_EQ(statistics().tunings, 2U);
}

TEST_F(ConcurrencyTest, EachLayerIsTunedOnceAndNoTwoAreTimedAtOnce) {
  std::atomic<int> timed_runs = 0;
  script.push_back({.name = "loser", .microseconds = 2, .noise = [&](int) {
                      EXPECT_FALSE(std::async([&] {
                                     const std::unique_lock lock(backend->own_stream_mutex(),
                                                                 std::try_to_lock);
                                     return lock.owns_lock();
                                   }).get());
                      ++timed_runs;
                      return 1.0;
                    }});
  start();
  {
    std::array<std::jthread, 8> threads;
    for (int number = 0; auto& thread : threads) {
      thread = std::jthread([this, own = number++] {
        call(shape(16 + own / 4, "stride=" + std::to_string(1 + own % 4)));
      });
    }
  }
  EXPECT_GT(timed_runs, 0);
  EXPECT_EQ(statistics().tunings, 4U);
}

}  // namespace
}  // namespace faltung::test
