#include "support/scripted_device.hpp"

#include <fmt/format.h>

#include <chrono>
#include <cstring>
#include <new>

#include "algorithm/rewrites/rewrites.hpp"
#include "cpu/algorithms/algorithms.hpp"
#include "planner/pin.hpp"
#include "support/host_copy.hpp"

namespace faltung::test {
namespace {

constexpr std::align_val_t alignment{Heap::allocation_alignment};

// A thread's own, so that runs on other threads cannot upset a timing, and in whole ticks, so that
// equal runs time as equal whatever ran before them.
thread_local std::chrono::nanoseconds clock_time{0};
thread_local double delayed_seconds = 0;
using Seconds = std::chrono::duration<double>;

class ActPlan final : public Executable {
 public:
  ActPlan(const Problem& problem, Act act, Diary& diary)
      : inner_(cpu::make_simple()->plan(problem, {}, {})),
        bias_(cpu::make_simple()->plan(
            Problem::backward_bias(problem.y(),
                                   TensorDesc::packed(problem.dtype(), problem.y().shape[1])),
            {}, {})),
        filter_bytes_(problem.w().element_count() * size_of(problem.dtype())),
        is_wrong_(act.is_wrong(problem)),
        act_(std::move(act)),
        diary_(diary) {}

  std::size_t workspace_bytes() const override { return act_.workspace; }

  std::size_t prepared_bytes() const override {
    return act_.filter_microseconds > 0 ? filter_bytes_ : 0;
  }
  void prepare(const void* w, void* prepared, void* /*workspace*/,
               Stream /*stream*/) const override {
    std::memcpy(prepared, w, filter_bytes_);
  }
  void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const override {
    run(tensors, workspace, stream);
    ScriptedBackend::spend(-act_.filter_microseconds * 1e-6);
  }

  bool can_sum_bias() const override { return act_.bias_error.has_value(); }
  void run_and_sum_bias(const Tensors& tensors, const BiasGradient& bias, void* workspace,
                        Stream stream) const override {
    run(tensors, workspace, stream);
    bias_->run({.dy = tensors.dy, .out = bias.data}, nullptr, stream);
    *static_cast<float*>(bias.data) += act_.bias_error.value_or(0);
  }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    // The sanitizers see a buffer that is too small, freed, or shared by two runs at once.
    if (act_.workspace > 0) {
      static_cast<char*>(workspace)[0] = static_cast<char*>(workspace)[act_.workspace - 1] = 1;
    }
    inner_->run(tensors, nullptr, stream);
    if (is_wrong_) *static_cast<float*>(tensors.out) += 1;
    const std::scoped_lock lock(diary_.mutex);
    ScriptedBackend::spend(act_.microseconds * 1e-6 * act_.noise(diary_.runs[act_.name]++));
    ScriptedBackend::spend(act_.delay_microseconds * 1e-6);
    delayed_seconds += act_.delay_microseconds * 1e-6;
    diary_.last_run = act_.name;
    diary_.outputs.insert(tensors.out);
    diary_.last_workspace = workspace;
  }

 private:
  ExecutablePtr inner_;
  ExecutablePtr bias_;
  std::size_t filter_bytes_;
  bool is_wrong_;
  Act act_;
  Diary& diary_;
};

class Troupe final : public Algorithm {
 public:
  Troupe(std::string name, std::vector<Act> script, Diary& diary)
      : name_(std::move(name)), script_(std::move(script)), diary_(diary) {}

  std::string_view name() const override { return name_; }
  bool is_vendors() const override { return name_ == "vendor"; }

  Offer offer(const Problem& problem) const override {
    Offer offer = refuse("not in the script");
    for (std::int64_t index = 0; index < std::ssize(script_); ++index) {
      const Act& act = script_[index];
      const Pin name(act.name);
      if (name.algorithm != name_ || !act.takes(problem)) continue;
      if (problem.options().math.deterministic && !act.deterministic) continue;
      const double likely =
          act.likely_microseconds > 0 ? act.likely_microseconds : 100.0 + double(index);
      offer.configs.push_back({name.config.value_or(""),
                               {index},
                               likely * 1e-6,
                               act.least_microseconds * 1e-6,
                               act.deterministic,
                               act.half_accumulation,
                               act.compile_seconds,
                               {},
                               !act.kernels.empty()});
    }
    return offer;
  }

  std::vector<Compilation> compilations(const Problem& problem,
                                        const Config& config) const override {
    const Act& act = script_[config.parameters[0]];
    std::vector<Compilation> all;
    for (const std::string& kernel : act.kernels) {
      const std::string name = fmt::format("{} for {}", kernel, problem.x().shape[2]);
      all.push_back({name, [this, name, fails = act.microseconds < 0] {
                       if (fails) throw Error("it does not compile");
                       const std::scoped_lock lock(diary_.mutex);
                       diary_.compiled.insert(name);
                     }});
    }
    return all;
  }

  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& /*parts*/) const override {
    const Act& act = script_[config.parameters[0]];
    const std::scoped_lock lock(diary_.mutex);
    ++diary_.plans[act.name];
    if (act.microseconds < 0) throw Error("it does not compile");
    return std::make_shared<ActPlan>(problem, act, diary_);
  }

 private:
  std::string name_;
  std::vector<Act> script_;
  Diary& diary_;
};

}  // namespace

void ScriptedBackend::spend(double seconds) {
  clock_time += std::chrono::round<std::chrono::nanoseconds>(Seconds(seconds));
}

double ScriptedBackend::now() const { return Seconds(clock_time).count(); }

void ScriptedBackend::begin_capture(Stream stream) {
  capturing_ = stream;
  ++graph_id_;
  graph_ = std::make_shared<char>();
}

std::shared_ptr<void> ScriptedBackend::end_capture() { return std::exchange(graph_, nullptr); }

std::optional<GraphId> ScriptedBackend::capture_on(Stream stream) const {
  return graph_ && stream.handle == capturing_.handle ? std::optional(graph_id_) : std::nullopt;
}

std::size_t ScriptedBackend::used() const {
  const std::scoped_lock lock(mutex_);
  std::size_t total = 0;
  for (const auto& [block, bytes] : blocks_) total += bytes;
  return total;
}

bool ScriptedBackend::holds(const void* memory) const {
  const std::scoped_lock lock(mutex_);
  return blocks_.contains(memory);
}

MemoryStatus ScriptedBackend::memory_status() const {
  return {capacity - std::min<std::size_t>(capacity, used()), 1024 * mebibyte};
}

void* ScriptedBackend::allocate(std::size_t bytes, Stream /*stream*/) {
  ++allocations;
  if (bytes > largest_block || bytes > memory_status().free)
    throw OutOfMemory("the script has no room");
  void* memory = operator new(bytes, alignment);
  const std::scoped_lock lock(mutex_);
  blocks_[memory] = bytes;
  return memory;
}

void ScriptedBackend::release(void* memory) noexcept {
  ++waits;
  const std::scoped_lock lock(mutex_);
  blocks_.erase(memory);
  operator delete(memory, alignment);
}

void ScriptedBackend::copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) {
  ++waits;
  if (bytes > 0) std::memcpy(to, from, bytes);
}

std::uintptr_t ScriptedBackend::queue_identity(Stream stream) const {
  return reinterpret_cast<std::uintptr_t>(stream.handle);
}

Replay ScriptedBackend::record(const Work& work) {
  return [this, work] {
    ++waits;
    delayed_seconds = 0;
    const double seconds = run_timed(work, own_stream())(true).value_or(0);
    return Sample{seconds, delayed_seconds};
  };
}

Stopwatch ScriptedBackend::run_timed(const Work& work, Stream stream) {
  const auto start = clock_time;
  work(stream);
  return [seconds = Seconds(clock_time - start).count()](bool) { return seconds; };
}

Stream stream_number(int number) {
  static std::array<char, 16> handles;
  return {&handles.at(number)};
}

void ScriptedTest::start() {
  device.reset();
  diary.plans.clear();
  diary.compiled.clear();
  diary.runs.clear();
  lines.clear();
  settings.log = [this](std::string_view line) { lines.emplace_back(line); };
  Registry registry;
  for (const Act& act : script) {
    const std::string name = Pin(act.name).algorithm;
    if (std::ranges::count(registry, name, &Algorithm::name) > 0) continue;
    registry.push_back(std::make_unique<Troupe>(name, script, diary));
  }
  if (has_rewrites) add_rewrites(registry, plan_host_copy, 1e9);
  auto owned = std::make_unique<ScriptedBackend>();
  backend = owned.get();
  backend->model = model;
  device =
      DeviceState::open(std::make_shared<Commons>(settings), std::move(owned), std::move(registry));
}

std::string ScriptedTest::call(const Problem& problem, const Selection& selection, Stream stream) {
  if (!device) start();
  const std::vector<float> x(problem.x().element_count(), 1);
  const std::vector<float> w(problem.w().element_count(), 1);
  std::vector<float> y(problem.y().element_count(), 10);
  device->call(problem, overlay(selection, *overlay(settings.selection)),
               {.x = x.data(), .w = w.data(), .out = y.data()}, stream);
  const Options& options = problem.options();
  EXPECT_THAT(y, testing::Each(options.alpha * double(w.size()) + options.beta * 10));
  const std::scoped_lock lock(diary.mutex);
  return diary.last_run;
}

std::vector<Candidate> ScriptedTest::find(const Selection& selection) {
  if (!device) start();
  return device->chooser.list(shape(8), overlay(selection, *overlay(settings.selection)));
}

std::string ScriptedTest::log() { return fmt::format("{}", fmt::join(lines, "\n")); }

Problem ScriptedTest::shape(int width, const std::string& more, int batch) {
  return Problem::parse(fmt::format("x={}x1x{} w=1x1x3 {}", batch, width, more));
}

}  // namespace faltung::test
