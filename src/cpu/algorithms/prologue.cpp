// A prologue as a pass of its own. It goes through the packed result in runs that stay in the
// cache.
#include <algorithm>
#include <array>

#include "cpu/algorithms/algorithms.hpp"
#include "cpu/kernels/finish.hpp"
#include "cpu/kernels/move.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "runtime/threads.hpp"

namespace faltung::cpu {
namespace {

constexpr Index run_length = 2048;
constexpr Index least_runs_per_thread = 16;

class ProloguePass {
 public:
  ProloguePass(const TensorDesc& from, const TensorDesc& to, const Prologue& prologue)
      : moves_(move_kernels(from.dtype, from.dtype)),
        finish_(finish_kernel(from.dtype)),
        function_{.activation = prologue.activation, .slope = prologue.slope},
        element_bytes_(Index(size_of(from.dtype))),
        count_(to.element_count()) {
    const AxisOrder order = memory_order(to);
    for (int place = to.shape.size() - 1; place >= 0; --place) {
      const Loop loop{to.shape[order[place]], from.strides[order[place]], 0};
      if (loop.count == 1) continue;
      if (!loops_.empty() && loop.from == loops_.back().from * loops_.back().count) {
        loops_.back().count *= loop.count;
      } else {
        loops_.push_back(loop);
      }
    }
    if (loops_.empty()) loops_.push_back({1, 1, 0});
  }

  void operator()(const void* from, void* to, const void* /*bias*/, Stream /*stream*/) const {
    const Index runs = ceil_div(count_, run_length);
    const auto threads = int(std::clamp<Index>(runs / least_runs_per_thread, 1, team_size()));
    if (threads == 1) {
      for (Index run = 0; run < runs; ++run) map_run(from, to, run * run_length);
      return;
    }
#pragma omp parallel for schedule(static) num_threads(threads)
    for (Index run = 0; run < runs; ++run) map_run(from, to, run * run_length);
  }

 private:
  static Slab row(Index count, Index step) { return {Loop{1, 0, 0}, {1, 0, 0}, {count, step, 1}}; }

  Index offset_of(Index number) const {
    Index offset = 0;
    for (const Loop& loop : loops_) {
      offset += number % loop.count * loop.from;
      number /= loop.count;
    }
    return offset;
  }

  void map_run(const void* from, void* to, Index first) const {
    // Zeros, since the last vector reaches past the elements.
    alignas(line_bytes) std::array<std::byte, run_length * sizeof(double)> room{};
    const Pointer values{room.data(), std::max<Index>(element_bytes_, sizeof(float))};
    const Pointer source{static_cast<std::byte*>(const_cast<void*>(from)), element_bytes_};
    const Index count = std::min(run_length, count_ - first);
    const Loop& inner = loops_.front();
    for (Index done = 0; done < count;) {
      const Index piece = std::min(count - done, inner.count - (first + done) % inner.count);
      moves_.load(source + offset_of(first + done), values + done, row(piece, inner.from));
      done += piece;
    }
    finish_({values, {}, {}, function_}, row(count, 0));
    moves_.store(values, Pointer{static_cast<std::byte*>(to), element_bytes_} + first,
                 row(count, 1));
  }

  MoveKernels moves_;
  FinishKernel finish_;
  Epilogue function_;
  Index element_bytes_;
  Index count_;
  /// Over the source, the innermost first.
  std::vector<Loop> loops_;
};

}  // namespace

Copy plan_prologue(const TensorDesc& from, const TensorDesc& to, const Prologue& prologue) {
  return ProloguePass(from, to, prologue);
}

}  // namespace faltung::cpu
