#include "support/scripted_device.hpp"

#include <fmt/format.h>

#include <chrono>
#include <cstring>
#include <new>

#include "algorithm/rewrites/rewrites.hpp"
#include "cpu/algorithms/algorithms.hpp"
#include "planner/select/pin.hpp"
#include "problem/operands.hpp"
#include "runtime/thread_flag.hpp"
#include "support/host_copy.hpp"

namespace faltung::test {
namespace {

constexpr std::align_val_t alignment{Heap::allocation_alignment};

// A thread's own, so that runs on other threads cannot upset a timing, and in whole ticks, so that
// equal runs time as equal whatever ran before them.
thread_local std::chrono::nanoseconds clock_time{0};
thread_local double delayed_seconds = 0;
thread_local double queueing_seconds = 0;
using Seconds = std::chrono::duration<double>;

class ScriptedPlan final : public Executable {
 public:
  ScriptedPlan(const Problem& problem, ScriptedConfig scripted, CallLog& call_log)
      : inner_(cpu::make_simple()->plan(problem, {}, {})),
        bias_(cpu::make_simple()->plan(
            Problem::backward_bias(problem.y(),
                                   TensorDesc::packed(problem.dtype(), problem.y().shape[1])),
            {}, {})),
        filter_bytes_(problem.w().element_count() * size_of(problem.dtype())),
        is_wrong_(scripted.is_wrong(problem)),
        size_(scripted.size(problem)),
        scripted_(std::move(scripted)),
        call_log_(call_log) {}

  std::size_t workspace_bytes() const override { return scripted_.workspace; }

  std::size_t prepared_bytes() const override {
    return scripted_.filter_microseconds > 0 ? filter_bytes_ : 0;
  }
  void prepare(const void* w, void* prepared, void* /*workspace*/,
               Stream /*stream*/) const override {
    std::memcpy(prepared, w, filter_bytes_);
  }
  void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const override {
    run(tensors, workspace, stream);
    ScriptedBackend::spend(-scripted_.filter_microseconds * 1e-6);
  }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    // The sanitizers see a buffer that is too small, freed, or shared by two runs at once.
    if (scripted_.workspace > 0) {
      static_cast<char*>(workspace)[0] = static_cast<char*>(workspace)[scripted_.workspace - 1] = 1;
    }
    inner_->run(tensors, nullptr, stream);
    if (tensors.db != nullptr) {
      bias_->run({.dy = tensors.dy, .out = tensors.db}, nullptr, stream);
      *static_cast<float*>(tensors.db) += scripted_.bias_error.value_or(0);
    }
    if (is_wrong_) *static_cast<float*>(tensors.out) += 1;
    const std::scoped_lock lock(call_log_.mutex);
    ScriptedBackend::spend(scripted_.microseconds * 1e-6 * size_ *
                           scripted_.noise(call_log_.runs[scripted_.name]++));
    ScriptedBackend::spend(scripted_.delay_microseconds * 1e-6);
    delayed_seconds += scripted_.delay_microseconds * 1e-6;
    call_log_.last_run = scripted_.name;
    call_log_.running_threads.insert(std::this_thread::get_id());
    call_log_.outputs.insert(tensors.out);
    call_log_.last_workspace = workspace;
  }

 private:
  ExecutablePtr inner_;
  ExecutablePtr bias_;
  std::size_t filter_bytes_;
  bool is_wrong_;
  double size_;
  ScriptedConfig scripted_;
  CallLog& call_log_;
};

class ScriptedAlgorithm final : public Algorithm {
 public:
  ScriptedAlgorithm(std::string name, std::vector<ScriptedConfig> script, CallLog& call_log)
      : name_(std::move(name)), script_(std::move(script)), call_log_(call_log) {}

  std::string_view name() const override { return name_; }
  std::string version() const override {
    return std::ranges::find(
               script_, name_,
               [](const ScriptedConfig& scripted) { return Pin(scripted.name).algorithm; })
        ->version;
  }
  bool is_vendors() const override { return name_ == "vendor"; }
  BlockParts fusions() const override { return {.bias_gradient = true}; }

  Offer make_offer(const Problem& problem) const override {
    Offer offer = all_configs(problem);
    std::erase_if(offer.configs, [&](const Config& config) {
      return !script_[config.parameters[0]].is_offered(problem);
    });
    return offer;
  }

  std::optional<Config> make_config(const Problem& problem, std::string_view name) const override {
    return take_config(all_configs(problem), name);
  }

  Offer all_configs(const Problem& problem) const {
    Offer offer = refuse("not in the script");
    for (std::int64_t index = 0; index < std::ssize(script_); ++index) {
      const ScriptedConfig& scripted = script_[index];
      const Pin name(scripted.name);
      if (name.algorithm != name_ || !scripted.takes(problem)) continue;
      if (block_parts(problem).bias_gradient && !scripted.bias_error) continue;
      if (problem.options().math.deterministic && !scripted.deterministic) continue;
      const double likely =
          scripted.likely_microseconds > 0 ? scripted.likely_microseconds : 100.0 + double(index);
      offer.configs.push_back({name.config.value_or(""),
                               {index},
                               likely * 1e-6,
                               scripted.least_microseconds * 1e-6,
                               scripted.deterministic,
                               scripted.half_accumulation,
                               scripted.compile_seconds,
                               {},
                               !scripted.kernels.empty()});
    }
    return offer;
  }

  std::vector<Compilation> compilations(const Problem& problem,
                                        const Config& config) const override {
    const ScriptedConfig& scripted = script_[config.parameters[0]];
    std::vector<Compilation> all;
    for (const std::string& kernel : scripted.kernels) {
      const std::string name = fmt::format("{} for {}", kernel, scripted.variant(problem));
      all.push_back({name, [this, name, &scripted] {
                       scripted.while_compiling();
                       if (scripted.microseconds < 0) throw Error("it does not compile");
                       const std::scoped_lock lock(call_log_.mutex);
                       call_log_.compiled.insert(name);
                     }});
    }
    return all;
  }

  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& /*parts*/) const override {
    const ScriptedConfig& scripted = script_[config.parameters[0]];
    if (!NoCompiling::holds()) scripted.while_compiling();
    const std::scoped_lock lock(call_log_.mutex);
    for (const Compilation& one : compilations(problem, config)) {
      if (NoCompiling::holds() && !call_log_.stored.contains(one.kernel))
        throw Error(one.kernel + " is not compiled");
      call_log_.stored.insert(one.kernel);
    }
    ++call_log_.plans[scripted.name];
    if (scripted.microseconds < 0) throw Error("it does not compile");
    return std::make_shared<ScriptedPlan>(problem, scripted, call_log_);
  }

 private:
  std::string name_;
  std::vector<ScriptedConfig> script_;
  CallLog& call_log_;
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

void ScriptedBackend::spend_queueing(double seconds) { queueing_seconds += seconds; }

Replay ScriptedBackend::record(const Work& work) {
  ++graphs;
  return record_as_calls(work, own_stream());
}

Replay ScriptedBackend::record_as_calls(const Work& work, Stream /*stream*/) {
  return [this, work] {
    ++waits;
    delayed_seconds = queueing_seconds = 0;
    const double seconds = run_timed(work, own_stream())(true).value_or(0);
    return Sample{seconds, delayed_seconds, queueing_seconds};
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
  call_log.plans.clear();
  call_log.compiled.clear();
  call_log.runs.clear();
  lines.clear();
  settings.log = [this](std::string_view line) { lines.emplace_back(line); };
  Registry registry;
  for (const ScriptedConfig& scripted : script) {
    const std::string name = Pin(scripted.name).algorithm;
    if (std::ranges::count(registry, name, &Algorithm::name) > 0) continue;
    registry.push_back(std::make_unique<ScriptedAlgorithm>(name, script, call_log));
  }
  if (has_rewrites) add_rewrites(registry, plan_host_copy, 1e9, "");
  if (splits_bias) registry.push_back(make_split_bias());
  auto owned = std::make_unique<ScriptedBackend>();
  backend = owned.get();
  backend->model = model;
  backend->shipped = shipped;
  backend->plans_slowly = plans_slowly;
  device = DeviceState::open(std::make_shared<EngineContext>(settings), std::move(owned),
                             std::move(registry));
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
  const std::scoped_lock lock(call_log.mutex);
  return call_log.last_run;
}

std::vector<Candidate> ScriptedTest::find(const Selection& selection) {
  if (!device) start();
  return device->plan_cache.list(shape(8), overlay(selection, *overlay(settings.selection)));
}

Selection ScriptedTest::with_host(double microseconds) {
  const auto bind = [=, this](const Problem& bound, const Tensors& tensors, Device, bool) {
    if (microseconds < 0) throw Error("it has no such layer");
    return [=, this, plan = cpu::make_simple()->plan(bound, {}, {})](Stream stream) {
      plan->run(tensors, nullptr, stream);
      ScriptedBackend::spend(microseconds * 1e-6);
      const std::scoped_lock lock(call_log.mutex);
      call_log.last_run = "host";
    };
  };
  return {.host = std::make_shared<HostKernel>(HostKernel{"host", bind})};
}

void ScriptedTest::wait() const {
  for (const auto& tune : device->plan_cache.pending()) tune();
}

std::string ScriptedTest::log() { return fmt::format("{}", fmt::join(lines, "\n")); }

Problem ScriptedTest::shape(int width, const std::string& more, int batch) {
  return Problem::parse(fmt::format("x={}x1x{} w=1x1x3 {}", batch, width, more));
}

}  // namespace faltung::test
