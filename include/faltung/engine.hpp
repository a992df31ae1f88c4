// The engine races algorithms on a problem, keeps the ranking and runs the winner.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "faltung/call.hpp"
#include "faltung/device.hpp"
#include "faltung/options.hpp"
#include "faltung/problem.hpp"
#include "faltung/settings.hpp"
#include "faltung/streaming.hpp"
#include "faltung/tensor.hpp"

#pragma GCC visibility push(default)
namespace faltung {

namespace internal {
struct [[gnu::visibility("hidden")]] Policy;
}

/// One config of one algorithm, and how it did on a problem.
struct Candidate {
  std::string algorithm;
  /// Empty when the algorithm has no variants, or refused the problem as a whole.
  std::string config;
  /// The time of one run. Absent when the candidate is out of the race.
  std::optional<double> seconds;
  std::size_t workspace_bytes = 0;
  /// Why it is out of the race.
  std::string reason;
  /// Its results repeat bit for bit.
  bool deterministic = true;
  bool half_accumulation = false;
  /// `seconds` comes from a cost model or from another shape, and not from timing this problem.
  bool estimated = false;
};

/// A name that pins it, such as "cudnn:eng28_k2=3" or "pad(cudnn:eng28_k2=3)".
std::string to_string(const Candidate& candidate);

struct Support {
  bool supported = false;
  /// Why not.
  std::string reason;

  explicit operator bool() const { return supported; }
};

/// Totals over an engine's life and all its devices.
struct Statistics {
  /// Calls and plans whose choice was ready, and those that had to make one.
  std::uint64_t cache_hits = 0;
  std::uint64_t selections = 0;
  /// Rankings that came from the store, served another shape, and were made by timing.
  std::uint64_t store_hits = 0;
  std::uint64_t near_reuses = 0;
  std::uint64_t tunings = 0;
  std::uint64_t candidates_timed = 0;
  /// Our own kernels, and those that cuDNN compiles.
  std::uint64_t compilations = 0;
  /// Choices that broke a pin or passed over a faster candidate for want of workspace, and runs
  /// that could not get the workspace of their choice.
  std::uint64_t fallbacks = 0;
  /// Candidates that failed the check, and choices that had no chance to take it.
  std::uint64_t barred = 0;
  std::uint64_t unchecked = 0;
  double selecting_seconds = 0;
  /// With Settings::time_runs. Runs that a CUDA graph captured do not count.
  double computing_seconds = 0;
  /// Held now, and at most, with tuning's.
  std::size_t workspace_bytes = 0;
  std::size_t peak_workspace_bytes = 0;
  /// Problems that calls have met and that Engine::wait would tune now.
  std::size_t pending = 0;
};

/// A plan's results on random data, held against float64.
struct Verdict {
  bool passed = false;
  /// norm(result - reference) / norm(reference) over the compared elements, and its limit.
  double error = 0;
  double bound = 0;
  std::int64_t compared_elements = 0;
  /// What was wrong.
  std::string reason;
};

/// A problem bound to a device and an algorithm. Cheap to copy, safe to share between threads, and
/// valid after its engine is gone.
class Plan {
 public:
  const Problem& problem() const;
  const Candidate& candidate() const;
  /// The loser, if the engine's best has raced a HostKernel. A host's kernel that was faster but
  /// failed the check has both a time and a reason.
  const std::optional<Candidate>& rival() const;
  /// Whether Engine::plan_for_call gave it for a problem whose tuning was still to come.
  bool is_pending() const;

  /// Queues the work on `stream`. It times nothing, and allocates only when the stream's workspace
  /// has to grow. If that fails, the next candidate in the ranking is planned and runs.
  void run(const Tensors& tensors, Stream stream = {}) const;
  /// Runs in the caller's workspace: candidate().workspace_bytes or more, aligned to 256 bytes.
  void run_in(void* workspace, std::size_t workspace_bytes, const Tensors& tensors,
              Stream stream = {}) const;

  /// For inference: a plan with its own copy of the filter at `w`, packed or transformed ahead. The
  /// algorithm is chosen again without that work, unless it was named. Its runs take no w, and have
  /// no fallback. It waits for `stream`, which must not be capturing.
  Plan with_filter(const void* w, Stream stream = {}) const;

  /// The median seconds of a run, on random tensors that do not stay in a GPU's cache.
  double benchmark() const;
  /// Runs on random tensors. All outputs must be written and nothing around them; their values are
  /// compared in full for a small problem and by a sample, with the borders, for a large one. Then
  /// a few NaNs must reach just their own outputs, and sums of integers must be exact.
  Verdict verify(std::uint64_t seed = 0) const;

 private:
  friend class Engine;
  struct [[gnu::visibility("hidden")]] State;
  explicit Plan(State state);
  std::shared_ptr<const State> state_;
};

/// Memory on a device, for programs that have no allocator of their own there.
class Buffer {
 public:
  void* data() const;
  std::size_t size() const;
  /// Both copy size() bytes, after the work on the default stream, and return when done.
  void upload(const void* host);
  void download(void* host) const;

 private:
  friend class Engine;
  struct [[gnu::visibility("hidden")]] State;
  explicit Buffer(std::shared_ptr<State> state);
  std::shared_ptr<State> state_;
};

/// The gradients that Engine::backward is to write.
struct Gradients {
  std::optional<Tensor> dx = {};
  std::optional<Tensor> dw = {};
  std::optional<Tensor> db = {};
};

/// Safe to share between threads. It chooses an algorithm for each problem, on tensors of its own,
/// and later calls reuse the choice. A call runs on the device that holds its tensors.
class Engine {
 public:
  Engine();
  explicit Engine(const Settings& settings);

  /// The same engine, with its rankings, workspace and statistics, under another selection. Fields
  /// that are unset stay as they are. For one call: engine.with({...}).forward(x, w, y).
  Engine with(const Selection& selection) const;

  void forward(const TensorView& x, const TensorView& w, const Tensor& y,
               const Options& options = {}, Stream stream = {});
  void forward(const TensorView& x, const TensorView& w, const TensorView& bias, const Tensor& y,
               const Options& options = {}, Stream stream = {});
  void backward_data(const TensorView& dy, const TensorView& w, const Tensor& dx,
                     const Options& options = {}, Stream stream = {});
  void backward_filter(const TensorView& x, const TensorView& dy, const Tensor& dw,
                       const Options& options = {}, Stream stream = {});
  void backward_bias(const TensorView& dy, const Tensor& db, const Options& options = {},
                     Stream stream = {});
  /// Any subset of the three gradients. Alpha and beta apply to each.
  void backward(const TensorView& x, const TensorView& w, const TensorView& dy,
                const Gradients& gradients, const Options& options = {}, Stream stream = {});
  /// See Problem::transposed.
  void transposed(const TensorView& x, const TensorView& w, const Tensor& y,
                  const Options& options = {}, const Dims& output_padding = 0, Stream stream = {});
  void transposed(const TensorView& x, const TensorView& w, const TensorView& bias, const Tensor& y,
                  const Options& options = {}, const Dims& output_padding = 0, Stream stream = {});
  /// Any of the above.
  void run(const Call& call, Stream stream = {});

  /// Tunes the problems that are pending, and tells `progress` before the first and after each.
  void wait(const std::function<void(std::size_t done, std::size_t total)>& progress = {});

  /// The choice that a call makes once warm-up and tuning are over.
  Plan plan(const Problem& problem, Device device = Device::cpu());
  /// For a stream that may be capturing a CUDA graph, or have work queued that would upset timing.
  Plan plan(const Problem& problem, Device device, Stream stream);
  /// What one call would run now, and it counts as that call. A framework asks before each of its
  /// own, so that it can call its kernel itself where that is the pick.
  Plan plan_for_call(const Problem& problem, Device device, Stream stream);
  /// One of the candidates with a time that find() returned. It has no fallback. Throws Error if it
  /// fails the check that a pick takes.
  Plan plan(const Problem& problem, Device device, const Candidate& candidate);
  /// On a GPU it compiles the kernels that the store does not have.
  StreamingPlan plan(const StreamingOp& op, Device device = Device::cpu());
  /// All candidates: the pick, the others by time, then those out of the race. Unless the mode is
  /// heuristic, the times are this problem's own.
  std::vector<Candidate> find(const Problem& problem, Device device = Device::cpu());
  /// Compiles, side by side, the GPU kernels that choosing for these problems is likely to need.
  /// That is quicker than compiling for each in turn. It runs nothing and changes no choice.
  void compile(const std::vector<Problem>& problems, Device device);
  /// Whether a first call on the problem returns without waiting for its race.
  bool defers(const Problem& problem, Device device);
  /// Whether the algorithm, named as for a pin, takes the problem. It runs and compiles nothing.
  Support supports(const Problem& problem, Device device, std::string_view algorithm);

  /// With Settings::time_runs, it waits for the runs that are queued.
  Statistics statistics() const;
  /// Forgets the choices in memory, starts warm-up again and frees the workspace. Plans, captured
  /// graphs and the store stay as they are.
  void reset();

  /// The CPU, then each usable GPU.
  std::vector<DeviceInfo> devices();
  Buffer allocate(std::size_t bytes, Device device);

 private:
  struct [[gnu::visibility("hidden")]] State;
  std::shared_ptr<State> state_;
  std::shared_ptr<const internal::Policy> policy_;
};

}  // namespace faltung
#pragma GCC visibility pop
