#include "cpu/algorithms/transformed/point_products.hpp"

namespace faltung::cpu {
namespace {

// Of the strips that each few tiles go through. They stay in the first cache meanwhile.
constexpr Index most_joined_elements = 4096;

}  // namespace

PointProducts::PointProducts(Index points, Index strip_rows, Index strip_width, Index most_tiles,
                             Ledger& own)
    : points_(points),
      strip_width_(strip_width),
      strip_stride_(strip_rows * strip_width),
      inputs_(own.reserve(double(most_tiles), sizeof(float*))),
      outputs_(own.reserve(double(most_tiles), sizeof(float*))) {}

void PointProducts::run(const Job& job, void* scratch) const {
  const float** const inputs = inputs_.in(scratch).as<const float*>();
  const std::span outputs(outputs_.in(scratch).as<float*>(), job.tiles);
  for (Index tile = 0; tile < job.tiles; ++tile) {
    inputs[tile] = job.image.data.as<float>() + tile * job.image.row_stride;
    outputs[tile] = job.sums.data.as<float>() + tile * job.sums.row_stride;
  }
  const Index together = std::max<Index>(1, most_joined_elements / strip_stride_);
  const Epilogue epilogue{.beta = job.accumulates ? 1.0 : 0.0};
  const auto filter_of = [&](Index point, Index strip) {
    return job.filter.data.as<const float>() + point * job.filter.point_stride +
           strip * strip_stride_;
  };
  for (Index point = 0; point < points_; ++point) {
    for (Index strip = 0; strip < job.strips; strip += together) {
      const Index count = std::min(together, job.strips - strip);
      const float* const next = strip + count < job.strips ? filter_of(point, strip + count)
                                                           : filter_of((point + 1) % points_, 0);
      multiply_(
          {{inputs, job.tiles, 1, {point * job.image.point_stride, job.channels}, nullptr},
           filter_of(point, strip),
           {reinterpret_cast<std::uintptr_t>(next), count * strip_stride_ * Index{sizeof(float)}},
           {outputs, point * job.sums.point_stride + strip * strip_width_, count * strip_width_,
            nullptr, epilogue}},
          {count, strip_stride_});
    }
  }
}

}  // namespace faltung::cpu
