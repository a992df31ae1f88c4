#include "chain.hpp"

#include <fmt/core.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>

#include "checksums.hpp"
#include "libtorch.hpp"

namespace faltung::python {
namespace {

void copy_residual(void* from, const Integers& strides, void* to, const TensorDesc& output) {
  const TensorDesc residual{output.dtype, output.shape, dims_from("the residual", strides)};
  libtorch::Tensor(to, output, Device::cpu()).assign({from, residual, Device::cpu()});
}

using Numbers = std::array<std::size_t, 4>;

ChainPlace place_from(const Numbers& numbers) {
  return {numbers[0], numbers[1], numbers[2], numbers[3]};
}

void make_step(ChainStep* self, const Engine& engine, bool prepares_filter, std::string_view text,
               const std::vector<Numbers>& places, std::size_t repeats,
               const std::optional<std::pair<Numbers, Integers>>& residual,
               std::shared_ptr<Tally> tally) {
  ChainStep step{prepares_filter ? engine.with({.prepares_filter = true}) : engine,
                 Problem::parse(text),
                 {},
                 repeats,
                 {},
                 std::move(tally)};
  if (places.size() != step.problem.operands().size())
    throw InvalidArgument(
        fmt::format("got {} places, expected one for each operand of {}", places.size(), text));
  std::ranges::transform(places, std::back_inserter(step.places), place_from);
  if (residual) step.residual.emplace(place_from(residual->first), residual->second);
  new (self) ChainStep(std::move(step));
}

}  // namespace

Chain::Chain(std::vector<ChainStep> steps, SlicedSteps sliced,
             const std::vector<StepRange>& sequences)
    : steps_(std::make_shared<std::vector<ChainStep>>(std::move(steps))),
      sliced_(sliced),
      plans_(steps_->size()) {
  for (const StepRange& range : sequences) {
    std::vector<Problem> layers;
    for (std::size_t at = range.first; at < range.second; ++at)
      layers.push_back(steps_->at(at).problem);
    sequences_.push_back({range, Sequence(std::move(layers))});
  }
}

std::size_t Chain::sequence_of(std::size_t step) const {
  const auto holds = [&](const Fused& one) {
    return one.steps.first <= step && step < one.steps.second;
  };
  return std::ranges::find_if(sequences_, holds) - sequences_.begin();
}

std::vector<std::pair<std::size_t, std::optional<Plan>>> Chain::new_picks(
    const std::vector<std::size_t>& outdated) const {
  std::vector<std::pair<std::size_t, std::optional<Plan>>> picks;
  for (std::size_t at = 0; at < plans_.size(); ++at) {
    ChainStep& step = (*steps_)[at];
    std::optional<Plan> pick;
    if (sequence_of(at) == sequences_.size())
      pick = step.engine.plan_for_call(step.problem, Device::cpu(), {});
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
  return changed;
}

std::size_t Chain::workspace_bytes() const {
  std::size_t bytes = 0;
  for (const Fused& one : sequences_) bytes = std::max(bytes, one.sequence.workspace_bytes());
  return bytes;
}

void* Chain::Addresses::of(const ChainPlace& place, std::size_t repeat) const {
  return std::bit_cast<void*>(bases.at(place.base) + place.offset + slice * place.slice_step +
                              repeat * place.repeat_step);
}

Tensors Chain::Addresses::of(const ChainStep& step, std::size_t repeat) const {
  Tensors tensors;
  for (auto place = step.places.begin(); const OperandEntry& entry : step.problem.operands())
    tensors.set_address(entry, of(*place++, repeat));
  return tensors;
}

void Chain::run(const std::vector<std::uintptr_t>& bases, std::uintptr_t workspace) const {
  if (std::ranges::count(plans_, nullptr) > 0) throw Error("a step of the chain has no plan");
  const Addresses whole{bases, std::bit_cast<void*>(workspace)};
  run_steps(0, sliced_.begin, whole);
  for (std::size_t slice = 0; slice < sliced_.slices; ++slice)
    run_steps(sliced_.begin, sliced_.end, {bases, whole.workspace, slice});
  run_steps(sliced_.end, plans_.size(), whole);
}

void Chain::run_steps(std::size_t begin, std::size_t end, const Addresses& addresses) const {
  for (std::size_t at = begin; at < end; ++at) {
    const std::optional<Plan>& pick = plans_[at]->pick;
    Tally& tally = *steps_->at(at).tally;
    if (pick) {
      run_step(at, *pick, addresses);
    } else if (const Fused& fused = sequences_.at(sequence_of(at)); at == fused.steps.first) {
      run_sequence(fused, addresses);
    }
    if (addresses.slice == 0) pick ? tally.count(*pick) : tally.count_call();
  }
}

void Chain::run_step(std::size_t number, const Plan& pick, const Addresses& addresses) const {
  const ChainStep& step = steps_->at(number);
  const std::optional<Plan>& prepared = plans_[number]->prepared;
  for (std::size_t repeat = 0; repeat < step.repeats; ++repeat) {
    Tensors tensors = addresses.of(step, repeat);
    if (prepared) tensors.w = nullptr;
    if (const auto& residual = step.residual) {
      copy_residual(addresses.of(residual->first, repeat), residual->second, tensors.out,
                    step.problem.output());
    }
    (prepared ? *prepared : pick).run(tensors);
  }
}

void Chain::run_sequence(const Fused& fused, const Addresses& addresses) const {
  const std::span steps(steps_->data() + fused.steps.first, fused.steps.second - fused.steps.first);
  std::vector<const void*> biases(steps.size());
  std::ranges::transform(steps, biases.begin(),
                         [&](const ChainStep& step) { return addresses.of(step).bias; });
  void* const out = addresses.of(steps.back()).out;
  const auto& residual = steps.back().residual;
  fused.sequence.run(
      {addresses.of(steps.front()).x, biases, residual ? addresses.of(residual->first) : out, out},
      addresses.workspace);
}

void Chain::note_picks() const {
  for (ChainStep& step : *steps_) {
    const std::optional<Plan> last = step.tally->totals().plan;
    if (last && last->is_pending() && last->problem() == step.problem)
      step.tally->count(step.engine.plan_for_call(step.problem, Device::cpu(), {}), 0);
  }
}

void bind_chains(nb::module_& module) {
  const nb::class_<Plan> plan(module, "Plan");
  nb::class_<ChainStep>(module, "ChainStep")
      .def("__init__", make_step, "engine"_a, "prepares_filter"_a, "problem"_a, "places"_a,
           "repeats"_a, "residual"_a.none(), "tally"_a);
  nb::class_<Chain>(module, "Chain")
      .def("__init__",
           [](Chain* self, std::vector<ChainStep> steps, std::size_t begin, std::size_t end,
              std::size_t slices, const std::vector<StepRange>& sequences) {
             new (self) Chain(std::move(steps), {begin, end, slices}, sequences);
           })
      .def_prop_ro("workspace_bytes", &Chain::workspace_bytes)
      .def("new_picks", &Chain::new_picks, WithoutGil())
      .def("with_pick", &Chain::with_pick, "step"_a, "pick"_a.none(), "filter"_a, WithoutGil())
      .def("run", &Chain::run, WithoutGil())
      .def("note_picks", &Chain::note_picks, WithoutGil());
  module.def("sequence_gains", [](const std::vector<std::string>& texts) {
    std::vector<Problem> layers;
    std::ranges::transform(texts, std::back_inserter(layers),
                           [](const std::string& text) { return Problem::parse(text); });
    return Sequence::gains(layers);
  });
  module.def("checksums", checksums, "exchange"_a, "tensors"_a, "constant"_a.none());
  module.def("prepare_bytes_to_fill", [](std::uintptr_t address, std::int64_t bytes) {
    prepare_to_fill(
        {std::bit_cast<void*>(address), TensorDesc::packed(DType::f32, bytes / 4), Device::cpu()});
  });
}

}  // namespace faltung::python
