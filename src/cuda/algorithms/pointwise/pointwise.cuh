// Layers whose taps never overlap, as one matrix product on Hopper. Copies run ahead in the
// background and transpose nothing: a passes through registers, which turn it as it is read, and
// the tensor cores read b either way round.
#pragma once

#include "cuda/algorithms/pointwise/output.cuh"
#include "cuda/algorithms/pointwise/panels.cuh"
#include "cuda/algorithms/pointwise/prologue.cuh"
#include "cuda/device/fragments.cuh"
#include "cuda/device/pipeline.cuh"

namespace faltung::cuda {

template <class Element, PointwiseShape Shape>
class PointwiseBuffer {
  static constexpr bool is_wide = is_same<Element, float>;
  static constexpr bool a_is_turned = Shape.a.is_turned != 0;
  static constexpr bool b_is_turned = Shape.b.is_turned != 0;
  static constexpr int columns = Shape.columns;
  static constexpr int a_bytes = Shape.a_bytes();
  static constexpr int b_bytes = Shape.b_bytes();
  static constexpr int chunk = chunk_length<Element>;
  static constexpr int slot_bytes = sizeof(Element) * Shape.a.spread;
  // Where four lanes of a load cover two chunks of each row, rows have to move by two.
  static constexpr int twist = slot_bytes == 4 && is_wide == a_is_turned ? 2 : 1;

 public:
  static constexpr int depth = panel_width / sizeof(Element);
  using PanelsOfA = Panels<Element, Shape.a, pointwise_rows, depth, slot_bytes, twist>;

  /// The pipeline's buffer `slot`, which holds the sum's part from `first`.
  __forceinline__ PointwiseBuffer(char* memory, unsigned slot, unsigned first)
      : a_(memory + slot * a_bytes),
        b_(memory + Shape.buffers * a_bytes +
           (Shape.kept_buffers != 0 ? first / depth : slot) * b_bytes) {}

  __forceinline__ void load(const PointwiseArguments& arguments, const Job& job,
                            const typename PanelsOfA::RowOffsets& rows, Span sum, bool is_first_job,
                            MBarrier& barrier) const {
    a_.load(job.matrix<Shape, 0>(arguments), arguments.a_map, job.rows, sum, barrier, &rows);
    if constexpr (Shape.has_regions != 0 && Shape.b.is_mapped != 0) {
      b_.load_taps(job.matrix<Shape, 1>(arguments), arguments.b_map, job.columns, sum, barrier);
    } else if (Shape.kept_buffers == 0 || is_first_job)
      b_.load(job.matrix<Shape, 1>(arguments), arguments.b_map, job.columns, sum, barrier);
  }

  /// Starts the products of one part of the buffer. It waits for them, or with two parts for those
  /// of the part before. Meanwhile the other warpgroup reads its a.
  template <int Part>
  __forceinline__ void add_part(WgmmaSums& sums, int first_row, int first,
                                PointwisePrologue<Element, Shape>& prologue) const {
    constexpr int steps = depth / (2 * chunk) / Shape.parts();
    const auto place_of = [](int step) { return (Part * steps + step) * 2 * chunk; };
    Bits<16> a[steps];
#pragma unroll
    for (int step = 0; step < steps; ++step) a[step] = read_a(first_row, place_of(step));
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      prologue.apply(a[step], first + place_of(step));
      if constexpr (is_wide) {
#pragma unroll
        for (unsigned& word : a[step].at) word = round_away_to_tf32(word);
      }
    }
    if constexpr (Part == 0 && Shape.b.is_mapped == 0) publish_to_products();
    begin_products();
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      unroll<parts_of(columns, 128)>([&]<int Half> {
        start_instruction<Element, smaller(128, columns - 128 * Half), b_is_turned>(
            sums.at + 16 * Half, a[step],
            swizzled_descriptor(b_.at(128 * Half, place_of(step)), depth * panel_width));
      });
    }
    end_products<Shape.parts() - 1>();
  }

 private:
  __forceinline__ Bits<16> read_a(int row, int first) const {
    const int lane = lane_number();
    Bits<16> words;
    if constexpr (slot_bytes == sizeof(Element) && !a_is_turned) {
      words = load_matrices<4>(a_.at(row + row_of_lane(), first + column_of_lane<Element>()));
    } else if constexpr (slot_bytes == 2) {
      words =
          load_matrices<4, true>(a_.at(row + lane / 8 % 2 * 8, first + lane % 8 + lane / 16 * 8));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words.at[i] = read_word(row + lane / 4 + i % 2 * 8,
                                first + lane % 4 * word_length<Element> + i / 2 * chunk);
      }
    }
    return words;
  }

  __forceinline__ unsigned read_word(int row, int place) const {
    const auto slot = [&](int i) { return load_shared<4>(a_.at(row, place + i)).at[0]; };
    if constexpr (is_wide) return slot(0);
    if constexpr (a_is_turned) return pair_of(slot(0), slot(1));
    const auto slots = load_shared<8>(a_.at(row, place));
    return pair_of(slots.at[0], slots.at[1]);
  }

  PanelsOfA a_;
  Panels<Element, Shape.b, columns, depth, sizeof(Element)> b_;
};

/// The producers write the gaps too, a piece in each round, so that this overlaps the products.
template <class Element, PointwiseShape Shape>
__forceinline__ void load_pointwise_jobs(const PointwiseArguments& arguments,
                                         Pipeline<Shape.buffers>& pipeline, char* memory) {
  using Buffer = PointwiseBuffer<Element, Shape>;
  constexpr bool has_gaps = Shape.has_gaps != 0;
#pragma unroll 1
  for (unsigned number = blockIdx.x; number < arguments.jobs; number = Job::after<Shape>(number)) {
    const Job job = Job::at<Shape>(arguments, number);
    const auto rows = Buffer::PanelsOfA::offsets_of_rows(job.matrix<Shape, 0>(arguments), job.rows);
    Span sum = job.sum;
    Span columns = job.columns;
#pragma unroll 1
    while (sum.first < sum.end || (has_gaps && columns.first < columns.end)) {
      if (sum.first < sum.end) {
        Buffer(memory, pipeline.producer_acquire(), sum.first)
            .load(arguments, job, rows, sum, number == blockIdx.x, pipeline.filling());
        pipeline.producer_commit_once_copied();
      }
      if constexpr (has_gaps) {
        if (columns.first < columns.end) finish_gaps<Element, Shape>(arguments, job.rows, columns);
      }
      sum.first += Buffer::depth;
      columns.first += Buffer::depth;
    }
  }
  finish_own_copies();
}

template <class Element, PointwiseShape Shape>
__forceinline__ void add_products(const Job& job, Pipeline<Shape.buffers>& pipeline, char* memory,
                                  int first_row, PointwisePrologue<Element, Shape>& prologue,
                                  WgmmaSums& sums) {
  using Buffer = PointwiseBuffer<Element, Shape>;
  constexpr bool runs_on = Shape.parts() > 1;
  // If products run on, a buffer is released only once those of the next have started.
  Pipeline<Shape.buffers> ahead = pipeline;
  pin<Shape.columns>(sums);
#pragma unroll 1
  for (int first = job.sum.first; first < job.sum.end; first += Buffer::depth) {
    const Buffer buffer(memory, (runs_on ? ahead : pipeline).consumer_wait(), first);
    ahead.skip();
    buffer.template add_part<0>(sums, first_row, first, prologue);
    if (!runs_on || first != job.sum.first) pipeline.consumer_release();
    if constexpr (runs_on) buffer.template add_part<1>(sums, first_row, first, prologue);
  }
  if constexpr (runs_on) {
    wait_for_products();
    if (job.sum.first < job.sum.end) pipeline.consumer_release();
  }
  pin<Shape.columns>(sums);
}

template <class Element, PointwiseShape Shape>
__forceinline__ void multiply_pointwise_jobs(const PointwiseArguments& arguments,
                                             Pipeline<Shape.buffers>& pipeline, char* memory,
                                             int warpgroup,
                                             PointwisePrologue<Element, Shape>& prologue) {
  constexpr int all_buffers_bytes = Shape.all_buffers_bytes();
  const int first_row =
      warpgroup * warpgroup_rows + static_cast<int>(threadIdx.x / warp_size % 4) * 16;
  PointwiseOutput<Element, Shape> output(arguments, warpgroup, memory + all_buffers_bytes);
  output.finisher().begin(Job::at<Shape>(arguments, blockIdx.x));
  typename PointwiseOutput<Element, Shape>::Biases biases{};
  int fetched_column = -1;
#pragma unroll 1
  for (unsigned number = blockIdx.x; number < arguments.jobs; number = Job::after<Shape>(number)) {
    const Job job = Job::at<Shape>(arguments, number);
    if constexpr (Shape.finishes_by_sample != 0) output.finisher().begin_again(job);
    // A short job would wait for them, behind the stores of the one before.
    if (job.columns.first != fetched_column) biases = output.fetch_biases(job);
    fetched_column = job.columns.first;
    prologue.begin(job, warpgroup, first_row);
    if constexpr (Shape.epilogue_kind.saved_tensors != 0) {
      if (number + gridDim.x < arguments.jobs)
        output.finisher().prefetch(Job::at<Shape>(arguments, number + gridDim.x));
    } else if constexpr (Shape.epilogue_kind.has_beta != 0) {
      output.prefetch_old(job);
    }
    WgmmaSums sums;
    add_products(job, pipeline, memory, first_row, prologue, sums);
    if (Shape.writes_partials != 0) admit_next_kernel();
    output.write(job, sums, biases);
    if constexpr (Shape.epilogue_kind.has_moments != 0 && Shape.finishes_by_sample != 0)
      output.finisher().leave(job);
  }
  if constexpr (Shape.epilogue_kind.has_moments != 0) {
    admit_next_kernel();
    if constexpr (Shape.finishes_by_sample == 0)
      output.finisher().leave(Job::at<Shape>(arguments, blockIdx.x));
  }
}

template <class Element, PointwiseShape Shape>
void pointwise(const PointwiseArguments& arguments) {
  constexpr PointwiseShape shape = Shape;
  constexpr int all_buffers_bytes = shape.all_buffers_bytes();
  Pipeline<Shape.buffers> pipeline;
  pipeline.begin(1, pointwise_warpgroups);
  // TMA has to see the new barriers.
  if constexpr (shape.a.is_mapped + shape.b.is_mapped != 0) publish_to_products();
  char* memory = shared_memory<char>() + barrier_bytes;
  memory += -shared_address(memory) % panel_alignment;
  constexpr int table_offset =
      all_buffers_bytes + shape.output_bytes() + pointwise_warpgroups * 4 * shape.finisher_floats();
  PointwisePrologue<Element, Shape> prologue(arguments,
                                             reinterpret_cast<float*>(memory + table_offset));
  __syncthreads();
  const int warpgroup = warpgroup_number() - 1;
  if (warpgroup < 0) {
    give_up_registers<104>();
    load_pointwise_jobs<Element, Shape>(arguments, pipeline, memory);
  } else {
    take_registers<200>();
    multiply_pointwise_jobs<Element, Shape>(arguments, pipeline, memory, warpgroup, prologue);
  }
}

}  // namespace faltung::cuda
