// A device whose clock, memory and graphs follow a script, with an algorithm whose configs take
// fixed times and may be wrong. It computes on the host, so results are real.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <limits>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "engine/device_state.hpp"
#include "support/scratch_folder.hpp"

namespace faltung::test {

inline constexpr std::size_t mebibyte = std::size_t{1} << 20U;

class ScriptedBackend final : public Backend {
 public:
  /// For a plan's run: moves the clock on by the time that it takes.
  static void spend(double seconds);
  /// The same for the host's time to queue it.
  static void spend_queueing(double seconds);

  void begin_capture(Stream stream);
  /// The graph lives as long as the result.
  std::shared_ptr<void> end_capture();
  std::size_t used() const;
  bool holds(const void* memory) const;

  std::string model = "Scripted";
  std::atomic<std::size_t> capacity = 1024 * mebibyte;
  /// Larger allocations fail although the memory seems free.
  std::atomic<std::size_t> largest_block = std::numeric_limits<std::size_t>::max();
  std::size_t cache_bytes = 0;
  double flops = 1e12;
  bool forbids_tf32 = false;
  /// Without it, the first call on a problem tunes.
  std::optional<WorkSize> largest_race = {};
  bool plans_slowly = false;
  std::vector<const char*> shipped;
  /// The part of the time spent in which the program did not work.
  double idle_seconds = 0;
  std::atomic<int> allocations = 0;
  /// Copies, frees, replays and explicit waits.
  std::atomic<int> waits = 0;
  /// Those that were recorded for timing.
  std::atomic<int> graphs = 0;

  Device device() const override { return Device::cpu(); }
  DeviceInfo info() const override { return {device(), model, capacity, {}}; }
  std::string fingerprint() const override { return model + "; version 1"; }
  MemoryStatus memory_status() const override;
  bool allows_tf32() const override { return !forbids_tf32; }
  double bytes_per_second() const override { return 1e12; }
  double flops_per_second() const override { return flops; }
  std::size_t cache_bytes_to_defeat() const override { return cache_bytes; }
  void* allocate(std::size_t bytes, Stream stream) override;
  void release(void* memory) noexcept override;
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override;
  Stream own_stream() override { return {this}; }
  void synchronize(Stream /*stream*/) override { ++waits; }
  void synchronize_all() noexcept override { ++waits; }
  std::uintptr_t queue_identity(Stream stream) const override;
  std::optional<GraphId> capture_on(Stream stream) const override;
  std::weak_ptr<void> watch_capture(Stream /*stream*/) override { return graph_; }
  double now() const override;
  double busy_seconds() const override { return now() - idle_seconds; }
  std::optional<WorkSize> largest_deferred_race() const override { return largest_race; }
  bool plans_in_background() const override { return plans_slowly; }
  std::span<const char* const> shipped_rankings() const override { return shipped; }
  Replay record(const Work& work) override;
  Replay record_as_calls(const Work& work, Stream stream) override;
  Stopwatch run_timed(const Work& work, Stream stream) override;

 private:
  mutable std::mutex mutex_;
  std::map<const void*, std::size_t> blocks_;
  Stream capturing_;
  GraphId graph_id_ = 0;
  std::shared_ptr<void> graph_;
};

/// Some streams that differ from each other.
Stream stream_number(int number);

/// One config. Its name is "algorithm" or "algorithm:config", and the algorithm "vendor" is one's.
struct ScriptedConfig {
  std::string name;
  double microseconds = 1;
  std::size_t workspace = 0;
  /// Without one, the cost model ranks configs in the order of the script.
  double likely_microseconds = 0;
  double least_microseconds = 0;
  bool deterministic = true;
  bool half_accumulation = false;
  double compile_seconds = 0;
  /// What it compiles, by name.
  std::vector<std::string> kernels = {};
  /// Which variant of them a problem takes.
  std::function<std::int64_t(const Problem&)> variant = [](const Problem& problem) {
    return problem.x().shape[2];
  };
  /// The part of its time that a prepared filter saves.
  double filter_microseconds = 0;
  std::function<bool(const Problem&)> takes = [](const Problem&) { return true; };
  /// Where it is not, it still runs by name.
  std::function<bool(const Problem&)> is_offered = [](const Problem&) { return true; };
  std::function<bool(const Problem&)> is_wrong = [](const Problem&) { return false; };
  /// With a value, it takes the bias gradient as a side output, and is off by this much.
  std::optional<float> bias_error = {};
  /// Multiplies the time of its runs, which it counts from 0.
  std::function<double(int run)> noise = [](int) { return 1.0; };
  /// Multiplies it too, for each problem.
  std::function<double(const Problem&)> size = [](const Problem&) { return 1.0; };
  /// What other programs add to each run, which the device notices.
  double delay_microseconds = 0;
  /// An algorithm has that of its first config.
  std::string version = {};
  /// Called by each of its compilations, and when it is planned.
  std::function<void()> while_compiling = [] {};
};

inline bool always(const Problem& /*problem*/) { return true; }

/// What the configs did.
struct CallLog {
  std::mutex mutex;
  std::map<std::string, int> plans;
  /// Each as "kernel for variant".
  std::multiset<std::string> compiled;
  /// The same for all that have been planned, in this process or an earlier one.
  std::set<std::string> stored;
  std::set<std::thread::id> running_threads;
  std::map<std::string, int> runs;
  std::string last_run;
  std::set<const void*> outputs;
  void* last_workspace = nullptr;
};

class ScriptedTest : public testing::Test {
 protected:
  /// Stands for a new process: only the store carries over.
  void start();
  /// Runs the problem on tensors of ones and checks the sums. Returns the name of the config that
  /// ran.
  std::string call(const Problem& problem, const Selection& selection = {}, Stream stream = {});
  std::string call(const Selection& selection = {}) { return call(shape(8), selection); }
  std::vector<Candidate> find(const Selection& selection = {});
  /// A host's kernel that takes that long, or refuses all for a negative time.
  Selection with_host(double microseconds);
  std::size_t pending() const { return device->plan_cache.pending().size(); }
  void wait() const;
  Statistics statistics() const { return device->engine_context->telemetry.totals(); }
  std::string log();

  /// One layer at different sizes.
  static Problem shape(int width, const std::string& more = "", int batch = 2);

  std::vector<ScriptedConfig> script;
  bool has_rewrites = false;
  bool splits_bias = false;
  std::vector<const char*> shipped;
  bool plans_slowly = false;
  std::string model = "Scripted";
  ScratchFolder folder;
  Settings settings{.store = {.folder = folder.path()}};
  CallLog call_log;
  std::vector<std::string> lines;
  ScriptedBackend* backend = nullptr;
  std::shared_ptr<DeviceState> device;
};

}  // namespace faltung::test
