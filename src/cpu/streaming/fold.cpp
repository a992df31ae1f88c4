// Folds filters, an output channel at a time. A CPU keeps the results, so this runs seldom.
#include <cmath>

#include "cpu/streaming/streaming.hpp"
#include "runtime/threads.hpp"

namespace faltung::cpu {
namespace {

constexpr Index least_weights_for_threads = 1 << 16;

struct FoldTask {
  FoldGeometry geometry;
  std::vector<FoldTerm> terms;
  StoredAs from;
  DType to;
};

ChannelMap map_of_channel(const std::vector<FoldTerm>& terms, int channel) {
  ChannelMap map;
  for (const FoldTerm& term : terms) {
    const double operand =
        double{read_stored(term.values, term.type, Index{channel} * term.stride, 0)} + term.number;
    map.append(term, ChannelMap::takes_root(term) ? std::sqrt(operand) : operand);
  }
  return map;
}

// Of the weights from `first` on that add up to these taps of the folded filter.
float sum_of_sources(const FoldTask& task, const void* w, int first, const int (&taps)[3]) {
  const FoldGeometry& geometry = task.geometry;
  const int* const strides = geometry.from.taps;
  const FoldGeometry::Taps planes = geometry.sources_of(0, taps[0]);
  const FoldGeometry::Taps rows = geometry.sources_of(1, taps[1]);
  const FoldGeometry::Taps columns = geometry.sources_of(2, taps[2]);
  float sum = 0;
  for (int d = planes.first; d < planes.end; ++d) {
    for (int h = rows.first; h < rows.end; ++h) {
      for (int column = columns.first; column < columns.end; ++column)
        sum += read_stored(w, task.from,
                           first + d * strides[0] + h * strides[1] + column * strides[2], 0);
    }
  }
  return sum;
}

template <class To>
void fold_channel(const FoldTask& task, int channel, const void* w, void* result, void* bias) {
  const FoldGeometry& geometry = task.geometry;
  const ChannelMap map = map_of_channel(task.terms, channel);
  if (geometry.has_wide_bias != 0) {
    static_cast<float*>(bias)[channel] = float(map.shift);
  } else {
    static_cast<To*>(bias)[channel] = narrow_to<To>(map.shift);
  }
  if (geometry.leaves_filter != 0) {
    static_cast<float*>(result)[channel] = float(map.scale);
    return;
  }
  auto* const folded = static_cast<To*>(result);
  const auto start_in = [&](const FoldStrides& strides) {
    return channel / geometry.outputs * strides.group + channel % geometry.outputs * strides.output;
  };
  const int from = start_in(geometry.from);
  const int columns = geometry.folded_taps(2);
  const int rows = geometry.folded_taps(1);
  for (int tap = 0; tap < geometry.folded_taps(0) * rows * columns; ++tap) {
    const int taps[3] = {tap / columns / rows, tap / columns % rows, tap % columns};
    int to = start_in(geometry.to);
    for (int axis = 0; axis < 3; ++axis) to += taps[axis] * geometry.to.taps[axis];
    for (int input = 0; input < geometry.inputs; ++input, to += geometry.to.input) {
      folded[to] = narrow_to<To>(map.scale *
                                 sum_of_sources(task, w, from + input * geometry.from.input, taps));
    }
  }
}

// Takes its addresses off the front of `rest`.
void run_fold_task(FoldTask task, Addresses& rest) {
  const auto next = [&] { return const_cast<void*>(std::exchange(rest, rest.subspan(1))[0]); };
  const void* const w = next();
  for (FoldTerm& term : task.terms) {
    if (term.type != StoredAs::absent) term.values = next();
  }
  void* const folded = next();
  void* const bias = next();
  const FoldGeometry& geometry = task.geometry;
  const bool is_large = Index{geometry.channels} * geometry.inputs >= least_weights_for_threads;
#pragma omp parallel for schedule(static) num_threads(team_size()) if (is_large)
  for (int channel = 0; channel < geometry.channels; ++channel) {
    visit_element(task.to, [&]<class To>(To) { fold_channel<To>(task, channel, w, folded, bias); });
  }
}

}  // namespace

StreamingPass plan_pass(const std::vector<Folding>& foldings) {
  std::vector<FoldTask> tasks;
  for (const Folding& folding : foldings) {
    FoldTask& task = tasks.emplace_back(FoldTask{fold_geometry_of(folding),
                                                 {},
                                                 static_cast<StoredAs>(folding.w.dtype),
                                                 folded_type_of(folding)});
    for (const ChannelTerm& term : folding.terms) task.terms.push_back(fold_term_of(term));
  }
  return {0, [tasks](Addresses addresses, void* /*workspace*/, Stream /*stream*/) {
            for (const FoldTask& task : tasks) run_fold_task(task, addresses);
          }};
}

}  // namespace faltung::cpu
