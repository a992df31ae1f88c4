#include "algorithm/rewrites/staged_plan.hpp"

#include <algorithm>
#include <utility>

#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/operands.hpp"
#include "runtime/backend.hpp"

namespace faltung {
namespace {

// How far the elements of `operand` move on each axis, going from one problem to the other.
Dims shift_between(const Problem& from, const Problem& to, Operand operand) {
  Dims shift{0, 0};
  const Dims& before = from.options().padding.before;
  for (int axis = 0; axis < before.size(); ++axis) {
    shift.push_back(operand == Operand::x ? before[axis] - to.options().padding.before[axis] : 0);
  }
  return shift;
}

bool is_staged(const Problem& outer, const Problem& inner, Operand operand) {
  return *find_operand(outer, operand) != *find_operand(inner, operand) ||
         std::ranges::any_of(shift_between(outer, inner, operand),
                             [](std::int64_t distance) { return distance != 0; });
}

class StagedPlan final : public Executable {
 public:
  StagedPlan(const Problem& outer, const Problem& inner, ExecutablePtr inner_plan,
             const CopyPlanner& plan_copy)
      : inner_(std::move(inner_plan)), inner_adds_bias_(inner.bias().has_value()) {
    reserve(static_cast<std::int64_t>(inner_->workspace_bytes()));
    for (const Operand operand : {Operand::x, Operand::w, Operand::y}) {
      if (!reads(outer, operand) || !is_staged(outer, inner, operand)) continue;
      const TensorDesc& staged = *find_operand(inner, operand);
      Input input{
          operand, reserve(staged),
          plan_copy({*find_operand(outer, operand), staged, shift_between(outer, inner, operand)})};
      if (operand == Operand::w) {
        filter_bytes_ = reserved_ - input.offset;
        filter_ = std::move(input);
      } else {
        images_.push_back(std::move(input));
      }
    }

    plan_output(outer, inner, plan_copy);
  }

  std::size_t workspace_bytes() const override { return reserved_; }
  bool reads_residual() const override { return !output_offset_ && inner_->reads_residual(); }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    Tensors rest = tensors;
    rest.w = stage_filter(tensors.w, workspace, stream);
    run_with(&Executable::run, rest, workspace, stream);
  }

  std::size_t prepared_bytes() const override {
    return inner_->prepared_bytes() > 0 ? inner_->prepared_bytes() : filter_bytes_;
  }

  void prepare(const void* w, void* prepared, void* workspace, Stream stream) const override {
    if (inner_->prepared_bytes() > 0) {
      inner_->prepare(stage_filter(w, workspace, stream), prepared, workspace, stream);
    } else if (filter_) {
      filter_->copy(w, prepared, nullptr, stream);
    }
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const override {
    run_with(&Executable::run_prepared, tensors, workspace, stream);
  }

 private:
  struct Input {
    Operand operand;
    std::int64_t offset;
    Copy copy;
  };

  // The inner problem has all of the epilogue, or alpha alone, or a beta of 1 for the bias.
  void plan_output(const Problem& outer, const Problem& inner, const CopyPlanner& plan_copy) {
    const Operand output = output_of(outer.pass());
    const bool inner_has_beta = inner.options().beta != 0;
    if (is_staged(outer, inner, output)) output_offset_ = reserve(inner.output());
    starts_from_bias_ = inner_has_beta && outer.options().beta == 0;
    std::optional<Index> bias_stride;
    if (const auto& bias = outer.bias(); bias && !inner_adds_bias_)
      bias_stride = effective_stride(*bias, 0);
    if (starts_from_bias_) {
      TensorDesc spread = inner.output();
      spread.alignment = outer.bias().value_or(spread).alignment;
      for (int axis = 0; axis < spread.shape.size(); ++axis) spread.strides[axis] = 0;
      spread.strides[1] = std::exchange(bias_stride, std::nullopt).value_or(0);
      start_ = plan_copy({spread, inner.output(), shift_between(outer, inner, output)});
    } else if (output_offset_ && inner_has_beta) {
      start_ = plan_copy({outer.output(), inner.output(), shift_between(outer, inner, output)});
    }

    Epilogue rest = epilogue_of(outer);
    rest.alpha = 1;
    if (inner_has_beta) rest.beta = 0;
    if (inner.options().activation != Activation::none) rest.activation = Activation::none;
    finish_adds_bias_ = bias_stride.has_value();
    if (!output_offset_ && !finish_adds_bias_ && rest.activation == Activation::none) return;
    finish_ = plan_copy(
        {inner.output(), outer.output(), shift_between(inner, outer, output), rest, bias_stride});
  }

  const void* stage_filter(const void* w, void* workspace, Stream stream) const {
    if (!filter_) return w;
    std::byte* const staged = static_cast<std::byte*>(workspace) + filter_->offset;
    filter_->copy(w, staged, nullptr, stream);
    return staged;
  }

  // The filter is ready for `run_inner`.
  void run_with(decltype(&Executable::run) run_inner, const Tensors& tensors, void* workspace,
                Stream stream) const {
    auto* const scratch = static_cast<std::byte*>(workspace);
    Tensors staged = tensors;
    for (const Input& input : images_) {
      input.copy(tensors.*input_slot(input.operand), scratch + input.offset, nullptr, stream);
      staged.*input_slot(input.operand) = scratch + input.offset;
    }
    if (output_offset_) staged.out = scratch + *output_offset_;
    if (!inner_adds_bias_) staged.bias = nullptr;
    if (start_) start_(starts_from_bias_ ? tensors.bias : tensors.out, staged.out, nullptr, stream);
    (*inner_.*run_inner)(staged, workspace, stream);
    if (finish_)
      finish_(staged.out, tensors.out, finish_adds_bias_ ? tensors.bias : nullptr, stream);
  }

  std::int64_t reserve(std::int64_t bytes) {
    const std::int64_t offset = round_up<std::int64_t>(reserved_, Backend::allocation_alignment);
    reserved_ = checked_add(offset, bytes);
    return offset;
  }
  std::int64_t reserve(const TensorDesc& packed) {
    return reserve(
        checked_mul(packed.element_count(), static_cast<std::int64_t>(size_of(packed.dtype))));
  }

  ExecutablePtr inner_;
  bool inner_adds_bias_;
  std::int64_t reserved_ = 0;
  std::vector<Input> images_;
  std::optional<Input> filter_;
  std::size_t filter_bytes_ = 0;
  std::optional<std::int64_t> output_offset_;
  // Gives the inner plan its old output.
  Copy start_;
  bool starts_from_bias_ = false;
  Copy finish_;
  bool finish_adds_bias_ = false;
};

}  // namespace

ExecutablePtr plan_staged(const Problem& outer, const Problem& inner, ExecutablePtr inner_plan,
                          const CopyPlanner& plan_copy) {
  return std::make_shared<StagedPlan>(outer, inner, std::move(inner_plan), plan_copy);
}

}  // namespace faltung
