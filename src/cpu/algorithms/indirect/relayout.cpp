#include "cpu/algorithms/indirect/relayout.hpp"

#include "algorithm/preparing_plan.hpp"
#include "cpu/algorithms/indirect/indirect.hpp"
#include "cpu/kernels/move.hpp"
#include "cpu/tiling/tasks.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"

namespace faltung::cpu {
namespace {

constexpr double least_products_per_copy = 48;
constexpr double usual_slice_bytes = 4 << 20;
constexpr double most_sample_bytes = 24 << 20;
constexpr double cycles_per_copy = 0.6;
// Of a task of a copy.
constexpr Index task_pixels = 256;
constexpr Index task_channels = 64;

bool is_copied(const TensorDesc& desc) { return !is_packed(desc, Layout::nhwc); }

double copied_per_sample(const Problem& problem) {
  const auto copied = [](const TensorDesc& desc) {
    return is_copied(desc) ? double(desc.element_count()) / double(desc.shape[0]) : 0;
  };
  return copied(problem.x()) + copied(problem.y());
}

TensorDesc slice_of(TensorDesc desc, Index samples) {
  desc.shape[0] = samples;
  if (!is_copied(desc)) return desc;
  Dims padded = desc.shape;
  constexpr Index element = sizeof(float);
  if (padded[1] >= task_channels) padded[1] = pitch_bytes(padded[1] * element) / element;
  return {desc.dtype, desc.shape, TensorDesc::packed(desc.dtype, padded, Layout::nhwc).strides};
}

// The image or the result, and its copy.
struct Side {
  Side(const TensorDesc& given, const TensorDesc& slice, Ledger& ledger)
      : channels(given.shape[1]),
        pixels(given.element_count() / given.shape[0] / channels),
        pitch(slice.strides[slice.shape.size() - 1]) {
    if (is_copied(given))
      copy = ledger.reserve(double(slice.shape[0] * pixels) * double(pitch), sizeof(float));
  }

  Pointer sample(const void* tensor, Index number) const {
    return Pointer{static_cast<std::byte*>(const_cast<void*>(tensor)), sizeof(float)} +
           number * channels * pixels;
  }

  Index channels;
  Index pixels;
  Index pitch;
  std::optional<Ledger::Entry> copy;
};

class RelayoutPlan final : public PreparingPlan {
 public:
  RelayoutPlan(const Problem& problem, const Problem& inner, ExecutablePtr inner_plan)
      : inner_(std::move(inner_plan)),
        team_{threads_for(inner)},
        image_slot_(problem.pass() == Pass::forward ? &Tensors::x : &Tensors::dy),
        has_beta_(problem.options().beta != 0),
        samples_(problem.x().shape[0]),
        slice_(inner.x().shape[0]),
        inner_workspace_(team_.shared.reserve(double(inner_->workspace_bytes()), 1)),
        image_(*find_operand(problem, image_of(problem.pass())),
               *find_operand(inner, image_of(problem.pass())), team_.shared),
        result_(problem.output(), inner.output(), team_.shared) {}

  std::size_t workspace_bytes() const override { return team_.workspace_bytes(); }
  std::size_t prepared_bytes() const override { return inner_->prepared_bytes(); }

  void prepare(const void* w, void* prepared, void* workspace, Stream stream) const override {
    inner_->prepare(w, prepared, workspace, stream);
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const override {
    Tensors own = tensors;
    for (Index first = 0; first < samples_; first += slice_) {
      const Pointer image = image_.sample(tensors.*image_slot_, first);
      const Pointer result = result_.sample(tensors.out, first);
      own.*image_slot_ = (image_.copy ? image_.copy->in(workspace) : image).address;
      own.out = (result_.copy ? result_.copy->in(workspace) : result).address;
      transpose(image_, image, workspace, true);
      if (has_beta_) transpose(result_, result, workspace, true);
      inner_->run_prepared(own, inner_workspace_.in(workspace).address, stream);
      transpose(result_, result, workspace, false);
    }
  }

 private:
  void transpose(const Side& side, Pointer tensor, void* workspace, bool loads) const {
    if (!side.copy) return;
    const Index pixel_parts = ceil_div(side.pixels, task_pixels);
    const Index channel_parts = ceil_div(side.channels, task_channels);
    team_.for_each_task(
        slice_ * pixel_parts * channel_parts, workspace, [&](Index number, void* /*scratch*/) {
          const Index sample = number / channel_parts / pixel_parts;
          const Range pixels =
              part_of(side.pixels, pixel_parts, number / channel_parts % pixel_parts);
          const Index channel = number % channel_parts * task_channels;
          const Index channels = std::min(task_channels, side.channels - channel);
          const Pointer planes =
              tensor + ((sample * side.channels + channel) * side.pixels + pixels.first);
          const Pointer copy = side.copy->in(workspace) +
                               ((sample * side.pixels + pixels.first) * side.pitch + channel);
          if (loads) {
            moves_.load(planes, copy,
                        {{{}, {pixels.count, 1, side.pitch}, {channels, side.pixels, 1}}});
          } else {
            moves_.store(copy, planes,
                         {{{}, {channels, 1, side.pixels}, {pixels.count, side.pitch, 1}}});
          }
        });
  }

  ExecutablePtr inner_;
  Team team_;
  MoveKernels moves_ = move_kernels(DType::f32, DType::f32);
  const void* Tensors::* image_slot_;
  bool has_beta_;
  Index samples_;
  Index slice_;
  // It comes first, since it has the room for the prepared filter.
  Ledger::Entry inner_workspace_;
  Side image_;
  Side result_;
};

}  // namespace

std::optional<Problem> with_channels_last(const Problem& problem) {
  const auto is_plain = [](const TensorDesc& desc) {
    return !is_copied(desc) || is_packed(desc, Layout::nchw);
  };
  if (problem.dtype() != DType::f32 || problem.pass() == Pass::backward_filter ||
      !is_plain(problem.x()) || !is_plain(problem.y()))
    return std::nullopt;
  const Index batch = problem.x().shape[0];
  const double copied = copied_per_sample(problem);
  const double bytes = copied * sizeof(float);
  if (copied == 0 || bytes > most_sample_bytes) return std::nullopt;
  Index samples = std::clamp(static_cast<Index>(usual_slice_bytes / bytes), Index{1}, batch);
  while (batch % samples != 0) --samples;
  Operands operands = operands_of(problem);
  operands.x = slice_of(problem.x(), samples);
  operands.y = slice_of(problem.y(), samples);
  return Problem(problem.pass(), operands, problem.options());
}

bool repays_copies(const Problem& problem) {
  return problem.flops() / 2 >=
         least_products_per_copy * copied_per_sample(problem) * double(problem.x().shape[0]);
}

PlanEstimate estimate_relayout(const Problem& problem, const Problem& inner,
                               const PlanEstimate& of_inner) {
  const auto batch = static_cast<double>(problem.x().shape[0]);
  return {of_inner.cycles * batch / double(inner.x().shape[0]) +
              cycles_per_copy * copied_per_sample(problem) * batch / threads_for(inner),
          of_inner.task_bytes, [problem, inner, make = of_inner.make] {
            return std::make_shared<RelayoutPlan>(problem, inner, make());
          }};
}

}  // namespace faltung::cpu
