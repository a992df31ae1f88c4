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

Chain::Chain(std::vector<ChainStep> steps, SlicedSteps sliced)
    : steps_(std::make_shared<std::vector<ChainStep>>(std::move(steps))),
      sliced_(sliced),
      plans_(steps_->size()) {}

std::vector<std::pair<std::size_t, Plan>> Chain::new_picks(
    const std::vector<std::size_t>& outdated) const {
  std::vector<std::pair<std::size_t, Plan>> picks;
  for (std::size_t at = 0; at < plans_.size(); ++at) {
    ChainStep& step = (*steps_)[at];
    Plan pick = step.engine.plan_for_call(step.problem, Device::cpu(), {});
    const bool is_known = plans_[at] && &plans_[at]->pick.candidate() == &pick.candidate();
    if (!is_known || std::ranges::count(outdated, at) > 0) picks.emplace_back(at, std::move(pick));
  }
  return picks;
}

Chain Chain::with_pick(std::size_t step, const Plan& pick, std::uintptr_t filter) const {
  Plans plans{pick, std::nullopt};
  if (filter != 0) plans.prepared = pick.with_filter(std::bit_cast<const void*>(filter));
  Chain changed = *this;
  changed.plans_.at(step) = std::make_shared<const Plans>(std::move(plans));
  return changed;
}

void Chain::run(const std::vector<std::uintptr_t>& bases) const {
  if (std::ranges::count(plans_, nullptr) > 0) throw Error("a step of the chain has no plan");
  run_steps(0, sliced_.begin, bases, 0);
  for (std::size_t slice = 0; slice < sliced_.slices; ++slice)
    run_steps(sliced_.begin, sliced_.end, bases, slice);
  run_steps(sliced_.end, plans_.size(), bases, 0);
}

void Chain::run_steps(std::size_t begin, std::size_t end, const std::vector<std::uintptr_t>& bases,
                      std::size_t slice) const {
  for (std::size_t at = begin; at < end; ++at) {
    const ChainStep& step = steps_->at(at);
    const auto& [pick, prepared] = *plans_[at];
    for (std::size_t repeat = 0; repeat < step.repeats; ++repeat) {
      const auto address_of = [&](const ChainPlace& place) {
        return std::bit_cast<void*>(bases.at(place.base) + place.offset + slice * place.slice_step +
                                    repeat * place.repeat_step);
      };
      Tensors tensors;
      for (auto place = step.places.begin(); const OperandEntry& entry : step.problem.operands())
        tensors.set_address(entry, address_of(*place++));
      if (prepared) tensors.w = nullptr;
      if (const auto& residual = step.residual)
        copy_residual(address_of(residual->first), residual->second, tensors.out,
                      step.problem.output());
      (prepared ? *prepared : pick).run(tensors);
    }
    if (slice == 0) step.tally->count(pick);
  }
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
              std::size_t slices) { new (self) Chain(std::move(steps), {begin, end, slices}); })
      .def("new_picks", &Chain::new_picks, WithoutGil())
      .def("with_pick", &Chain::with_pick, WithoutGil())
      .def("run", &Chain::run, WithoutGil())
      .def("note_picks", &Chain::note_picks, WithoutGil());
  module.def("checksums", checksums, "exchange"_a, "tensors"_a, "constant"_a.none());
  module.def("prepare_bytes_to_fill", [](std::uintptr_t address, std::int64_t bytes) {
    prepare_to_fill(
        {std::bit_cast<void*>(address), TensorDesc::packed(DType::f32, bytes / 4), Device::cpu()});
  });
}

}  // namespace faltung::python
