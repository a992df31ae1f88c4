// The engine races algorithms on a problem, keeps the ranking and runs the winner.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "faltung/device.hpp"
#include "faltung/options.hpp"
#include "faltung/problem.hpp"
#include "faltung/tensor.hpp"

namespace faltung {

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

  /// Queues the work on `stream`. It compiles and times nothing, and allocates device memory only
  /// when the stream's workspace has to grow.
  void run(const Tensors& tensors, Stream stream = {}) const;

  /// The median seconds of a run, on random tensors that do not stay in a GPU's cache.
  double benchmark() const;
  /// Runs on random tensors. All outputs must be written and nothing around them; their values are
  /// compared in full for a small problem and by a sample, with the borders, for a large one.
  Verdict verify(std::uint64_t seed = 0) const;

 private:
  friend class Engine;
  struct State;
  explicit Plan(std::shared_ptr<const State> state);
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
  struct State;
  explicit Buffer(std::shared_ptr<State> state);
  std::shared_ptr<State> state_;
};

/// The gradients that Engine::backward is to write.
struct Gradients {
  std::optional<Tensor> dx = {};
  std::optional<Tensor> dw = {};
  std::optional<Tensor> db = {};
};

/// Safe to share between threads. The first call on a problem tunes it, on tensors of the engine's
/// own; later calls reuse the winner. A call runs on the device that holds its tensors.
class Engine {
 public:
  Engine();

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

  /// The fastest candidate whose results passed the check.
  Plan plan(const Problem& problem, Device device = Device::cpu());
  /// One of the timed candidates that find() returned.
  Plan plan(const Problem& problem, Device device, const Candidate& candidate);
  /// All candidates: the pick, the others by time, then those out of the race.
  std::vector<Candidate> find(const Problem& problem, Device device = Device::cpu());

  /// The CPU, then each usable GPU.
  std::vector<DeviceInfo> devices();
  Buffer allocate(std::size_t bytes, Device device);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace faltung
