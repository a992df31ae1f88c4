#include "chain.hpp"

#include "libtorch.hpp"

namespace faltung::python {

Chain::Chain(const Exchange& exchange, Device device, std::vector<ChainStep> steps,
             SlicedSteps sliced, const std::vector<StepRange>& sequences)
    : exchange_(exchange),
      device_(device),
      steps_(std::make_shared<std::vector<ChainStep>>(std::move(steps))),
      sliced_(sliced),
      plans_(steps_->size()) {
  for (const StepRange& range : sequences) {
    std::vector<Problem> layers;
    for (std::size_t at = range.first; at < range.second; ++at)
      layers.push_back(convolution(at).problem);
    sequences_.push_back({range, Sequence(std::move(layers))});
  }
}

ConvolutionStep& Chain::convolution(std::size_t step) const {
  return std::get<ConvolutionStep>(steps_->at(step));
}

std::size_t Chain::sequence_of(std::size_t step) const {
  const auto holds = [&](const Fused& one) {
    return one.steps.first <= step && step < one.steps.second;
  };
  return std::ranges::find_if(sequences_, holds) - sequences_.begin();
}

std::vector<std::pair<std::size_t, std::optional<Plan>>> Chain::new_picks(
    const std::vector<std::size_t>& outdated) const {
  const Stream stream = exchange_.current_stream(device_);
  std::vector<std::pair<std::size_t, std::optional<Plan>>> picks;
  for (std::size_t at = 0; at < plans_.size(); ++at) {
    auto* const step = std::get_if<ConvolutionStep>(&(*steps_)[at]);
    if (step == nullptr) continue;
    std::optional<Plan> pick;
    if (sequence_of(at) == sequences_.size())
      pick = step->engine.plan_for_call(step->problem, device_, stream);
    const auto& known = plans_[at];
    const bool is_known =
        known && (!pick || !known->pick || &known->pick->candidate() == &pick->candidate());
    if (!is_known || std::ranges::count(outdated, at) > 0) picks.emplace_back(at, std::move(pick));
  }
  return picks;
}

Chain Chain::with_pick(std::size_t step, const std::optional<Plan>& pick,
                       std::uintptr_t filter) const {
  const auto* const w = std::bit_cast<const void*>(filter);
  Chain changed = *this;
  Plans plans{pick, std::nullopt};
  if (!pick) {
    auto& [steps, sequence] = changed.sequences_.at(sequence_of(step));
    sequence = sequence.with_filter(step - steps.first, w);
  } else if (w != nullptr) {
    plans.prepared = pick->with_filter(w);
  }
  changed.plans_.at(step) = std::make_shared<const Plans>(std::move(plans));
  changed.bytes_with_workspace_ = changed.end_of_workspaces();
  return changed;
}

std::size_t Chain::end_of_workspaces() const {
  std::size_t end = 0;
  for (std::size_t at = 0; at < plans_.size(); ++at) {
    if (!plans_[at]) continue;
    const std::optional<Plan>& pick = plans_[at]->pick;
    const std::optional<std::size_t>& free = convolution(at).free_offset;
    if (pick && free) end = std::max(end, *free + pick->candidate().workspace_bytes);
  }
  return end;
}

std::size_t Chain::workspace_bytes() const {
  std::size_t bytes = 0;
  for (const Fused& one : sequences_) bytes = std::max(bytes, one.sequence.workspace_bytes());
  for (const ChainStep& step : *steps_) {
    if (const auto* streaming = std::get_if<StreamingStep>(&step))
      bytes = std::max(bytes, streaming->plan.workspace_bytes());
  }
  return bytes;
}

void* Chain::Addresses::of(const ChainPlace& place) const {
  return std::bit_cast<void*>(bases.at(place.base) + place.offset + slice * place.slice_step);
}

Tensors Chain::Addresses::of(const ConvolutionStep& step) const {
  Tensors tensors;
  for (auto place = step.places.begin(); const OperandEntry& entry : step.problem.operands())
    tensors.set_address(entry, of(*place++));
  return tensors;
}

void Chain::run(const std::vector<std::uintptr_t>& bases, SharedBuffer shared) const {
  const Addresses whole{bases, shared, exchange_.current_stream(device_)};
  run_steps(0, sliced_.begin, whole);
  for (std::size_t slice = 0; slice < sliced_.slices; ++slice)
    run_steps(sliced_.begin, sliced_.end, {bases, shared, whole.stream, slice});
  run_steps(sliced_.end, plans_.size(), whole);
}

void Chain::run_steps(std::size_t begin, std::size_t end, const Addresses& addresses) const {
  std::vector<const void*> operands;
  for (std::size_t at = begin; at < end; ++at) {
    if (const auto* streaming = std::get_if<StreamingStep>(&steps_->at(at))) {
      operands.clear();
      for (const ChainPlace& place : streaming->places) operands.push_back(addresses.of(place));
      streaming->plan.run(operands, addresses.shared.workspace(), addresses.stream);
    } else {
      run_convolution(at, addresses);
    }
  }
}

void Chain::run_convolution(std::size_t number, const Addresses& addresses) const {
  if (!plans_[number]) throw Error("a step of the chain has no plan");
  const auto& [pick, prepared] = *plans_[number];
  const ConvolutionStep& step = convolution(number);
  if (pick) {
    Tensors tensors = addresses.of(step);
    if (prepared) tensors.w = nullptr;
    run_plan(step, prepared ? *prepared : *pick, tensors, addresses);
  } else if (const Fused& fused = sequences_.at(sequence_of(number)); number == fused.steps.first) {
    run_sequence(fused, addresses);
  }
  if (addresses.slice == 0) pick ? step.tally->count(*pick) : step.tally->count_call();
}

void Chain::run_plan(const ConvolutionStep& step, const Plan& plan, Tensors tensors,
                     const Addresses& addresses) const {
  if (step.residual) {
    const auto& [place, desc] = *step.residual;
    const TensorDesc& output = step.problem.output();
    if (desc == output) {
      tensors.residual = addresses.of(place);
    } else {
      libtorch::Tensor(tensors.out, output, device_).assign({addresses.of(place), desc, device_});
    }
  }
  const std::size_t bytes = plan.candidate().workspace_bytes;
  if (step.free_offset && bytes > 0 && *step.free_offset + bytes <= addresses.shared.bytes) {
    plan.run_in(addresses.shared.at(*step.free_offset), bytes, tensors, addresses.stream);
  } else {
    plan.run(tensors, addresses.stream);
  }
}

void Chain::run_sequence(const Fused& fused, const Addresses& addresses) const {
  const auto [begin, end] = fused.steps;
  std::vector<const void*> biases;
  for (std::size_t at = begin; at < end; ++at) biases.push_back(addresses.of(convolution(at)).bias);
  const ConvolutionStep& last = convolution(end - 1);
  void* const out = addresses.of(last).out;
  fused.sequence.run({addresses.of(convolution(begin)).x, biases,
                      last.residual ? addresses.of(last.residual->first) : out, out},
                     addresses.shared.workspace());
}

void Chain::note_picks() const {
  for (ChainStep& one : *steps_) {
    auto* const step = std::get_if<ConvolutionStep>(&one);
    if (step == nullptr) continue;
    const std::optional<Plan> last = step->tally->totals().plan;
    if (last && last->is_pending() && last->problem() == step->problem)
      step->tally->count(step->engine.plan_for_call(step->problem, device_, {}), 0);
  }
}

}  // namespace faltung::python
