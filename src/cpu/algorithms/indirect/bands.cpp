#include "cpu/algorithms/indirect/bands.hpp"

#include <bit>
#include <numeric>
#include <ranges>

namespace faltung::cpu {
namespace {

// Each step reads all filters, which takes this many pixels to repay.
constexpr Index least_step_pixels = 48;
// A band of no more is one step.
constexpr Index most_step_pixels = 112;

}  // namespace

Range Bands::Layer::image_rows(Range rows) const {
  const CorrelationAxis& along = correlation.along(y_axis);
  const Index first = along.phases[0].start + rows.first * along.image_step;
  const Index last =
      first + (rows.count - 1) * along.image_step + (along.phases[0].taps - 1) * along.tap_step;
  const Index begin = std::max<Index>(first, 0);
  const Index end = std::min(last + 1, correlation.shapes.image.size[y_axis]);
  return {begin, rows.count > 0 ? std::max<Index>(end - begin, 0) : 0};
}

Bands::Bands(const std::vector<Problem>& problems, int threads) : team_{threads} {
  std::size_t scratch_bytes = 0;
  for (const Problem& problem : problems) {
    const Correlation correlation(problem);
    const auto estimate =
        is_depthwise(correlation) ? estimate_indirect_slide : estimate_indirect_product;
    auto plan =
        std::static_pointer_cast<const RowPlan>(estimate(correlation, 1, Form::usual).make());
    scratch_bytes = std::max(scratch_bytes, plan->workspace_bytes() - plan->prepared_bytes());
    layers_.push_back({correlation, std::move(plan), problem.flops()});
  }
  plan_scratch_ = team_.own.reserve(double(scratch_bytes), 1);
  progress_ = team_.own.reserve(double(layers_.size()), sizeof(Progress));
  const Coordinates& result = layers_.back().correlation.shapes.result.size;
  bands_ = std::min<Index>(result[y_axis], threads / std::gcd<Index>(threads, samples()));
  // With many samples, the last round of them matters little.
  if (samples() >= Index{4} * threads) bands_ = 1;
  const Index band_rows = ceil_div(result[y_axis], bands_);
  has_one_step_ = band_rows * result[x_axis] <= most_step_pixels;
  step_rows_ = has_one_step_
                   ? band_rows
                   : std::min(result[y_axis], ceil_div(least_step_pixels, result[x_axis]));
  tasks_per_band_ = bands_ % 2 == 0 ? 2 : 1;
  const Index parts = bands_ / tasks_per_band_;
  rows_left_ = team_.shared.reserve(double(samples() * parts), line_bytes);
  for (Index number = std::ssize(layers_) - 1, rows = step_rows_; number > 0; --number) {
    const CorrelationAxis& along = layers_[number].correlation.along(y_axis);
    Layer& before = layers_[number - 1];
    const Index span = (rows - 1) * along.image_step + (along.phases[0].taps - 1) * along.tap_step;
    before.ring_rows = rows = std::min(span + 1, before.height());
    Coordinates size = before.correlation.shapes.result.size;
    before.ring = team_.own.reserve(
        double(rows) * double(size[x_axis] * size[group_axis] * size[channel_axis]), sizeof(float));
  }
}

double Bands::work_ratio() const {
  double whole = 0;
  for (const Layer& layer : layers_) whole += layer.flops;
  double slowest = 0;
  for (Index number = 0; number < bands_; ++number) {
    double flops = 0;
    Range rows = part_of(layers_.back().height(), bands_, number);
    for (const Layer& layer : layers_ | std::views::reverse) {
      flops += layer.flops * double(rows.count) / double(layer.height() * samples());
      rows = layer.image_rows(rows);
    }
    slowest = std::max(slowest, flops);
  }
  return slowest * double(round_up<Index>(samples() * bands_, team_.threads)) / whole;
}

double Bands::working_bytes() const {
  auto bytes = static_cast<double>(team_.own.bytes());
  for (const Layer& layer : layers_) bytes += double(layer.plan->prepared_bytes());
  return bytes;
}

void Bands::run(const SequenceTensors& tensors, std::span<const std::shared_ptr<void>> filters,
                void* workspace) const {
  const Index parts = bands_ / tasks_per_band_;
  const auto band = [&](Index number) {
    return part_of(layers_.back().height(), parts, number % parts);
  };
  const auto rows_left = [&](Index number) {
    return (rows_left_.in(workspace) + number).as<Index>();
  };
  for (Index number = 0; number < samples() * parts; ++number)
    *rows_left(number) = band(number).count;
  team_.for_each_task(samples() * bands_, workspace, [&](Index task, void* scratch) {
    const std::span layers(progress_.in(scratch).as<Progress>(), layers_.size());
    const bool is_rising = task % tasks_per_band_ == 1;
    for (std::size_t number = 0; number < layers.size(); ++number) {
      RowJob job = job_of(number, tensors, scratch);
      job.filter = static_cast<const float*>(filters[number].get());
      job.sample = task / bands_;
      std::construct_at(&layers[number],
                        Progress{job, is_rising, is_rising ? layers_[number].height() : 0});
    }
    run_task(layers, band(task / tasks_per_band_), *rows_left(task / tasks_per_band_), scratch);
  });
}

void Bands::run_task(std::span<Progress> layers, Range band, Index& rows_left,
                     void* scratch) const {
  for (Index done = 0;;) {
    const Index left = std::atomic_ref(rows_left).fetch_sub(step_rows_, std::memory_order_relaxed);
    const Index count = std::min(left, step_rows_);
    if (count <= 0) return;
    const Index first = layers.back().is_rising ? band.count - done - count : done;
    add_rows(layers, {band.first + first, count}, scratch);
    done += count;
  }
}

RowJob Bands::job_of(std::size_t number, const SequenceTensors& tensors, void* scratch) const {
  const Layer& layer = layers_[number];
  RowJob job{
      layer.correlation.bind({.x = tensors.x, .bias = tensors.biases[number], .out = tensors.out}),
      {number > 0 ? layers_[number - 1].ring_rows : 0, layer.ring_rows}};
  const auto move_into_ring = [&](Volume& tensor, const Layer& owner) {
    tensor.data = owner.ring.in(scratch);
    tensor.stride[outer_axis] = 0;
  };
  if (job.rings.image > 0) move_into_ring(job.parties.image, layers_[number - 1]);
  if (job.rings.result > 0) move_into_ring(job.parties.result, layer);
  job.to_old =
      std::bit_cast<std::uintptr_t>(tensors.residual) - std::bit_cast<std::uintptr_t>(tensors.out);
  return job;
}

// Of the last of those layers, unless it has them.
void Bands::add_rows(std::span<Progress> layers, Range rows, void* scratch) const {
  auto& [job, is_rising, edge] = layers.back();
  const Index begin = is_rising ? rows.first : std::max(rows.first, edge);
  const Index end = is_rising ? std::min(rows.first + rows.count, edge) : rows.first + rows.count;
  if (begin >= end) return;
  job.rows = {begin, end - begin};
  const Layer& layer = layers_[layers.size() - 1];
  if (layers.size() > 1)
    add_rows(layers.first(layers.size() - 1), layer.image_rows(job.rows), scratch);
  layer.plan->run_rows(job, plan_scratch_.in(scratch).address);
  edge = is_rising ? begin : end;
}

}  // namespace faltung::cpu
