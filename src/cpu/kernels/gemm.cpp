#include "cpu/kernels/gemm.hpp"

#include <utility>

#include "cpu/kernels/activation.hpp"
#include "cpu/kernels/loops.hpp"
#include "problem/checked.hpp"
#include "problem/element.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/gemm.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

#include "cpu/kernels/gather-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

// Six rows of sums, one row of the right factor and a broadcast have to fit the registers.
constexpr int tile_vectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;
// A strip of the right factor, this deep and one tile wide, stays in L1.
constexpr Index most_depth = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3 ? 128 : 256;
// A piece of the left factor, this high and most_depth wide, stays in L2.
constexpr Index piece_rows = 16 * tile_rows;
// Rounding errors grow with the length of a sum, so after this many stages the sums move into f64.
constexpr Index round_stages = 64;

template <class Real>
constexpr auto lanes = static_cast<Index>(hn::MaxLanes(hn::ScalableTag<Real>()));

template <class Real>
constexpr Index pitch(Index columns) {
  return pitch_bytes(columns * Index{sizeof(Real)}) / Index{sizeof(Real)};
}

constexpr Index left_bytes = std::max(piece_rows * pitch_bytes(most_depth * Index{sizeof(double)}),
                                      most_depth* pitch_bytes(piece_rows* Index{sizeof(double)}));

std::size_t scratch_bytes(Index rows, Index row_bytes, Index depth) {
  const Index sets_of_sums = depth > round_stages * most_depth ? 3 : 1;
  return left_bytes + (most_depth + sets_of_sums * rows) * pitch_bytes(row_bytes);
}

// Sums start from zero and are added to `sums` at the end. Besides hiding that load, summing in
// stages keeps the error of a very long reduction small.
template <class Real, int Rows, int Vectors>
void multiply_tile(Block<Real> left, const Real* right, Real* sums, Index pitch, Index depth,
                   bool accumulate) {
  const hn::ScalableTag<Real> tag;
  hn::Vec<decltype(tag)> tile[Rows][Vectors];
#pragma GCC unroll 32
  for (int at = 0; at < Rows * Vectors; ++at) tile[at / Vectors][at % Vectors] = hn::Zero(tag);
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) prefetch_to_write(sums + row * pitch);
  const Real* column = left.data;
#pragma GCC unroll 2
  for (Index step = 0; step < depth; ++step, column += left.column_stride, right += pitch) {
    hn::Vec<decltype(tag)> strip[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) strip[v] = hn::Load(tag, right + v * lanes<Real>);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const auto factor = hn::Set(tag, column[row * left.row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) tile[row][v] = hn::MulAdd(factor, strip[v], tile[row][v]);
    }
  }
#pragma GCC unroll 32
  for (int at = 0; at < Rows * Vectors; ++at) {
    Real* const to = sums + at / Vectors * pitch + at % Vectors * lanes<Real>;
    const auto sum = tile[at / Vectors][at % Vectors];
    hn::Store(accumulate ? hn::Add(sum, hn::Load(tag, to)) : sum, tag, to);
  }
}

template <class Real, int... Shapes>
constexpr auto tile_table(std::integer_sequence<int, Shapes...> /*shapes*/) {
  return std::array{&multiply_tile<Real, Shapes / tile_vectors + 1, Shapes % tile_vectors + 1>...};
}

// `right` and `sums` have one pitch, and whole vectors in each row.
template <class Real>
void multiply_piece(Block<Real> left, const Real* right, Real* sums, Index pitch, Index rows,
                    Index vectors, Index depth, bool accumulate) {
  static constexpr auto tiles =
      tile_table<Real>(std::make_integer_sequence<int, tile_rows * tile_vectors>());
  for (Index vector = 0; vector < vectors; vector += tile_vectors) {
    const Index width = std::min<Index>(tile_vectors, vectors - vector);
    const Index column = vector * lanes<Real>;
    for (Index row = 0; row < rows; row += tile_rows) {
      const Index height = std::min(tile_rows, rows - row);
      tiles[(height - 1) * tile_vectors + width - 1](
          {left.data + row * left.row_stride, left.row_stride, left.column_stride}, right + column,
          sums + row * pitch + column, pitch, depth, accumulate);
    }
  }
}

template <class From, class To>
void add_rows(const From* from, To* to, Index pitch, const GemmTask& task, bool accumulate) {
  for (Index row = 0; row < task.rows.count; ++row, from += pitch, to += pitch) {
    for (Index column = 0; column < task.columns.count; ++column)
      to[column] = static_cast<To>(accumulate ? to[column] + from[column] : from[column]);
  }
}

template <class Element>
Block<const Element> bias_block(const Product& product, const void* bias, const GemmTask& task) {
  if (bias == nullptr) return {nullptr, 0, 0};
  const Index channels = (product.bias_by_row ? product.out.rows : product.out.columns).size();
  const Index first =
      task.group * channels + (product.bias_by_row ? task.rows : task.columns).first;
  const Block<const Element> by_row{static_cast<const Element*>(bias) + first * product.bias_stride,
                                    product.bias_stride, 0};
  return product.bias_by_row ? by_row : by_row.transposed();
}

template <class Element>
void run_task(const Product& product, const ProductData& data, const GemmTask& task,
              void* scratch) {
  using Real = ComputeType<Element>;
  const Index vectors = ceil_div(task.columns.count, lanes<Real>);
  const Index row_pitch = pitch<Real>(vectors * lanes<Real>);
  auto* const left = static_cast<Real*>(scratch);
  Real* const right = left + left_bytes / Index{sizeof(Real)};
  Real* const sums = right + most_depth * row_pitch;
  auto* const earlier_sums = reinterpret_cast<double*>(sums + task.rows.count * row_pitch);
  const auto* left_source =
      static_cast<const Element*>(data.left) + task.group * product.left.group_stride;
  const auto* right_source =
      static_cast<const Element*>(data.right) + task.group * product.right.group_stride;

  const Index total_depth = product.left.columns.size();
  if (total_depth == 0) std::fill_n(sums, task.rows.count * row_pitch, Real{0});
  // Leftovers in the lanes past the last column could be subnormal, and slow.
  for (Index step = 0; step < std::min(most_depth, total_depth); ++step) {
    const hn::ScalableTag<Real> tag;
    hn::Store(hn::Zero(tag), tag, right + step * row_pitch + (vectors - 1) * lanes<Real>);
  }
  // The tile reads the left factor with any strides, so it keeps the direction it has in memory.
  const bool left_by_rows =
      run_cost(product.left.columns, most_depth, 1) <= run_cost(product.left.rows, piece_rows, 1);
  const Block<Real> piece = left_by_rows ? Block<Real>{left, pitch<Real>(most_depth), 1}
                                         : Block<Real>{left, 1, pitch<Real>(piece_rows)};
  const Index stages = std::max<Index>(1, ceil_div(total_depth, most_depth));
  const Index stage_depth = round_up<Index>(ceil_div(total_depth, stages), 16);
  const Index round_depth = round_stages * stage_depth;

  for (Index done = 0; done < total_depth; done += stage_depth) {
    const bool starts_round = done % round_depth == 0;
    if (starts_round && done > 0) add_rows(sums, earlier_sums, row_pitch, task, done > round_depth);
    const Range depth{done, std::min(stage_depth, total_depth - done)};
    gather(product.right, right_source, depth, task.columns, Block<Real>{right, row_pitch, 1});
    for (Index row = 0; row < task.rows.count; row += piece_rows) {
      const Range rows{task.rows.first + row, std::min(piece_rows, task.rows.count - row)};
      gather(product.left, left_source, rows, depth, piece);
      multiply_piece(piece, right, sums + row * row_pitch, row_pitch, rows.count, vectors,
                     depth.count, !starts_round);
    }
  }
  if (total_depth > round_depth) add_rows(earlier_sums, sums, row_pitch, task, true);
  scatter(product.out, static_cast<Element*>(data.out) + task.group * product.out.group_stride,
          task.rows, task.columns, Block<Real>{sums, row_pitch, 1},
          bias_block<Element>(product, data.bias, task), product.epilogue);
}

}  // namespace

GemmKernel describe_kernel() {
  return {hwy::TargetName(HWY_TARGET),
          tile_vectors * lanes<float> * Index{sizeof(float)},
          scratch_bytes,
          {run_task<double>, run_task<float>, run_task<Float16>, run_task<BFloat16>}};
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_kernel);

GemmKernel gemm_kernel() { return HWY_DYNAMIC_DISPATCH(describe_kernel)(); }

}  // namespace faltung::cpu
#endif
