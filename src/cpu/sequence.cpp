#include "faltung/sequence.hpp"

#include <fmt/core.h>

#include <bit>
#include <new>

#include "cpu/algorithms/indirect/bands.hpp"
#include "cpu/algorithms/indirect/patches.hpp"
#include "cpu/cpu.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"
#include "problem/validation.hpp"

namespace faltung {
namespace {

std::string refusal_of(const Problem& layer, bool is_first, const Problem* next) {
  if (layer.pass() != Pass::forward || layer.x().shape.size() != 4 ||
      block_parts(layer) != BlockParts())
    return "expected a forward pass on two axes, without a prologue, scale, addend, norm or "
           "statistics";
  if (layer.dtype() != DType::f32) return "expected f32";
  const bool has_planes = is_first && is_packed(layer.x(), Layout::nchw);
  if (layer.x().element_count() == 0 || layer.y().element_count() == 0 ||
      !(has_planes || is_packed(layer.x(), Layout::nhwc)) || !is_packed(layer.y(), Layout::nhwc))
    return "expected x and y packed in nhwc, and not empty";
  if (next != nullptr && next->x().shape != layer.y().shape)
    return "expected a result of the shape of the next layer's x";
  if (layer.options().beta != 0 && (next != nullptr || is_depthwise(cpu::Correlation(layer))))
    return "expected a beta only in a last layer that is not depthwise";
  const std::string reason = cpu::refusal_of_indirect(layer);
  return reason.empty() ? "" : "expected one that `indirect` takes, but " + reason;
}

std::string refusal_of(const std::vector<Problem>& layers) {
  if (layers.empty()) return "got no layer, expected one or more";
  for (std::size_t at = 0; at < layers.size(); ++at) {
    const std::string reason =
        refusal_of(layers[at], at == 0, at + 1 < layers.size() ? &layers[at + 1] : nullptr);
    if (!reason.empty())
      return fmt::format("layer {} is {}, {}", at, to_string(layers[at]), reason);
  }
  return "";
}

std::size_t bytes_of(const TensorDesc& desc) { return desc.element_count() * sizeof(float); }

bool overlap(const void* first, std::size_t first_bytes, const void* second,
             std::size_t second_bytes) {
  const auto distance =
      std::bit_cast<std::uintptr_t>(second) - std::bit_cast<std::uintptr_t>(first);
  return distance < first_bytes || -distance < second_bytes;
}

}  // namespace

class Sequence::State {
 public:
  explicit State(std::vector<Problem> given)
      : layers(std::move(given)), bands(layers, team_size()) {}

  void check(const SequenceTensors& tensors, void* workspace) const {
    const Problem& last = layers.back();
    const std::size_t bytes = bytes_of(last.y());
    check_address("x", tensors.x, layers.front().x());
    check_address("out", tensors.out, last.y());
    if (overlap(tensors.x, bytes_of(layers.front().x()), tensors.out, bytes))
      reject("out overlaps x, expected memory of its own");
    if (last.options().beta != 0) {
      check_address("residual", tensors.residual, last.y());
      if (tensors.residual != tensors.out && overlap(tensors.residual, bytes, tensors.out, bytes))
        reject("out overlaps a part of the residual, expected all of it or none");
    }
    if (tensors.biases.size() != layers.size())
      reject("got {} biases, expected {}", tensors.biases.size(), layers.size());
    for (std::size_t at = 0; at < layers.size(); ++at) {
      if (const auto& bias = layers[at].bias()) check_address("a bias", tensors.biases[at], *bias);
    }
    if (workspace == nullptr || std::bit_cast<std::uintptr_t>(workspace) % cpu::line_bytes != 0)
      reject("the workspace is at {}, expected a multiple of {}", workspace, cpu::line_bytes);
  }

  std::vector<Problem> layers;
  cpu::Bands bands;
};

Sequence::Sequence(std::vector<Problem> layers) : filters_(layers.size()) {
  if (const std::string reason = refusal_of(layers); !reason.empty()) reject("{}", reason);
  state_ = std::make_shared<const State>(std::move(layers));
}

bool Sequence::gains(const std::vector<Problem>& layers) {
  // The rows that two bands share may add this much.
  constexpr double most_work = 1.1;
  if (layers.size() < 2 || !refusal_of(layers).empty()) return false;
  for (const Problem& layer : layers) {
    // Winograd and the FFT would gain more.
    const cpu::Correlation correlation(layer);
    const double taps = double(layer.w().shape[2]) * double(layer.w().shape[3]);
    if (taps > (is_depthwise(correlation) ? 81 : 1) && !gathers_patches(correlation)) return false;
  }
  const cpu::Bands bands(layers, team_size());
  const double most_bytes = (bands.has_one_step() ? 4 : 1.5) * cpu::task_cache_bytes();
  return bands.work_ratio() <= most_work && bands.working_bytes() <= most_bytes;
}

std::size_t Sequence::workspace_bytes() const { return state_->bands.workspace_bytes(); }

Sequence Sequence::with_filter(std::size_t layer, const void* w) const {
  static constexpr std::align_val_t alignment{cpu::line_bytes};
  if (layer >= filters_.size())
    reject("got layer {}, expected one below {}", layer, filters_.size());
  check_address("w", w, state_->layers[layer].w());
  const cpu::RowPlan& plan = state_->bands.plan_of(layer);
  void* const packed = operator new(plan.prepared_bytes(), alignment, std::nothrow);
  if (packed == nullptr)
    throw OutOfMemory(fmt::format("cannot allocate {} bytes on the host", plan.prepared_bytes()));
  const std::shared_ptr<void> owner(packed,
                                    [](void* memory) { operator delete(memory, alignment); });
  plan.prepare(w, packed, packed, {});
  Sequence changed = *this;
  changed.filters_[layer] = owner;
  return changed;
}

void Sequence::run(const SequenceTensors& tensors, void* workspace) const {
  if (const auto missing = std::ranges::find(filters_, nullptr); missing != filters_.end())
    reject("layer {} has no filter, expected one from with_filter", missing - filters_.begin());
  state_->check(tensors, workspace);
  state_->bands.run(tensors, filters_, workspace);
}

}  // namespace faltung
