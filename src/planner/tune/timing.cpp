#include "planner/tune/timing.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "planner/tune/rotation.hpp"

namespace faltung {
namespace {

// A run this long dwarfs the cost of being the first: loading code and warming caches.
constexpr double long_run_seconds = 3;
// Waiting this long for queued work is no longer a matter of the scheduler's whims.
constexpr double long_wait_seconds = 5e-3;
// What one candidate's further samples may take together.
constexpr double sampling_seconds = 0.05;
// After three samples, more will not bring a candidate this far behind into the final.
constexpr double out_of_reach_ratio = 1.25;
// Long enough to go round the sets of tensors, and to load the GPU as a model does.
constexpr double final_batch_seconds = 1e-3;
// Of a sample that counts as undisturbed.
constexpr double most_delay = 0.1;
// Undisturbed samples of one piece of work differ by less than this ratio and this time together.
constexpr double agreement = 1.5;
constexpr double jitter_seconds = 20e-6;

struct WallTime {
  double total;
  /// After the work was queued. A library loads its kernels before that.
  double waiting;
};

WallTime run_and_wait(Backend& backend, const Work& work) {
  const double start = backend.now();
  work(backend.own_stream());
  const double queued = backend.now();
  backend.synchronize(backend.own_stream());
  const double done = backend.now();
  return {done - start, done - queued};
}

int runs_to_fill(double seconds, double one_run, int most) {
  return static_cast<int>(std::clamp(seconds / std::max(one_run, 1e-9), 1.0, double(most)));
}

Work repeated(const Work& work, int times) {
  return [work, times](Stream stream) {
    for (int time = 0; time < times; ++time) work(stream);
  };
}

// Not in a graph, whose capture would make another thread's wait for the device fail.
Replay record_repeated(Backend& backend, const Work& work, int times) {
  return backend.record_as_calls(repeated(work, times), backend.own_stream());
}

// Short runs go in batches, so that the clock's own cost does not count.
int batch_for(double one_run) { return runs_to_fill(300e-6, one_run, 16); }

// A sample is disturbed if the device reports a delay, or if no other sample comes close to it.
class Samples {
 public:
  void add(const Sample& sample, int runs) {
    const double seconds = sample.seconds / runs;
    second_ = std::min(second_, std::max(least_, seconds));
    least_ = std::min(least_, seconds);
    queueing_ = std::min(queueing_, sample.queueing / runs);
    const bool is_delayed = sample.delay > most_delay * sample.seconds;
    undelayed_ = std::min(undelayed_, seconds - (is_delayed ? sample.delay / runs : 0));
    if (!is_delayed) least_clean_ = std::min(least_clean_, seconds);
  }

  double least() const { return least_; }

  Timing timing() const {
    if (least_clean_ > agreement * least_) return {least_, undelayed_, queueing_};
    const bool is_confirmed = std::isinf(second_) || second_ < agreement * least_ + jitter_seconds;
    return {least_, is_confirmed ? least_ : least_ * least_ / second_, queueing_};
  }

 private:
  static constexpr double none = std::numeric_limits<double>::infinity();

  double least_ = none;
  double second_ = none;
  double least_clean_ = none;
  double undelayed_ = none;
  double queueing_ = none;
};

}  // namespace

Timing race_time(Backend& backend, const Work& work, double time_to_beat) {
  const WallTime first = run_and_wait(backend, work);
  const bool is_beaten = first.waiting > long_wait_seconds + 4 * time_to_beat;
  if (is_beaten || first.total > long_run_seconds) return {first.total, first.total};
  Replay replay = record_repeated(backend, work, 1);
  Samples samples;
  samples.add(replay(), 1);
  const int batch = batch_for(samples.least());
  if (batch > 1) replay = record_repeated(backend, work, batch);
  const double one_sample = samples.least() * batch;
  const int usual =
      one_sample > sampling_seconds ? 0 : runs_to_fill(sampling_seconds, one_sample, 5);
  for (int sample = 0; sample < usual; ++sample) {
    samples.add(replay(), batch);
    // One slow sample may be bad luck, so it takes two.
    if (samples.least() > 2 * time_to_beat + jitter_seconds) break;
    if (sample > 0 && samples.least() > out_of_reach_ratio * time_to_beat) break;
  }
  for (int left = runs_to_fill(2 * sampling_seconds, one_sample, 8); left > 0; --left) {
    const Timing so_far = samples.timing();
    if (so_far.at_best >= std::min(so_far.seconds, time_to_beat)) break;
    samples.add(replay(), batch);
  }
  return samples.timing();
}

std::vector<Timing> time_in_turns(Backend& backend, const std::vector<Work>& works, double one_run,
                                  double seconds_each) {
  if (works.size() < 2 || one_run > sampling_seconds) return {};
  const int batch = runs_to_fill(final_batch_seconds, one_run, 32);
  std::vector<Replay> replays;
  replays.reserve(works.size());
  for (const Work& work : works) replays.push_back(record_repeated(backend, work, batch));
  std::vector<Samples> samples(works.size());
  const double seconds = std::min(seconds_each, sampling_seconds);
  for (int round = runs_to_fill(seconds, one_run * batch, 6); round >= 0; --round) {
    for (std::size_t at = 0; at < works.size(); ++at) samples[at].add(replays[at](), batch);
  }
  std::vector<Timing> timings(works.size());
  std::ranges::transform(samples, timings.begin(), &Samples::timing);
  return timings;
}

std::vector<Timing> time_as_calls(Backend& backend, const std::vector<Work>& works, Stream stream,
                                  double seconds_each) {
  std::vector<Sample> firsts;
  for (const Work& work : works) {
    // A library plans, and may tune, in its first run.
    work(stream);
    backend.synchronize(stream);
    firsts.push_back(backend.record_as_calls(work, stream)());
  }
  const auto [quickest, slowest] = std::ranges::minmax(firsts, {}, &Sample::seconds);
  const double longest = slowest.seconds;
  const int batch = runs_to_fill(final_batch_seconds, longest, 8);
  std::vector<Replay> replays;
  std::vector<Samples> samples(works.size());
  for (std::size_t at = 0; at < works.size(); ++at) {
    replays.push_back(backend.record_as_calls(repeated(works[at], batch), stream));
    if (batch == 1) samples[at].add(firsts[at], 1);
  }
  const bool is_clear = longest > sampling_seconds && longest > 2 * quickest.seconds;
  const double seconds = std::min(seconds_each, sampling_seconds);
  for (int round = is_clear ? -1 : runs_to_fill(seconds, longest * batch, 5); round >= 0; --round) {
    for (std::size_t at = 0; at < works.size(); ++at) samples[at].add(replays[at](), batch);
  }
  std::vector<Timing> timings(works.size());
  std::ranges::transform(samples, timings.begin(), &Samples::timing);
  return timings;
}

double benchmark_time(Backend& backend, Heap& heap, const Problem& problem, const Executable& plan,
                      void* workspace) {
  const TestTensors test_tensors(backend, heap, problem, 0);
  Rotation rotation(backend, heap, test_tensors);
  rotation.outgrow_cache(64);
  const auto sets = static_cast<int>(rotation.size());
  const Work round = [&](Stream stream) {
    for (int set = 0; set < sets; ++set) plan.run(rotation.next(), workspace, stream);
  };
  run_and_wait(backend, round);
  const double one_round = run_and_wait(backend, round).total;
  const int rounds = runs_to_fill(2e-3, one_round, 32);
  const Replay replay = backend.record(repeated(round, rounds));
  std::vector<double> samples(std::max(3, runs_to_fill(0.5, one_round * rounds, 21)));
  for (double& sample : samples) sample = replay().seconds / (rounds * sets);
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

}  // namespace faltung
