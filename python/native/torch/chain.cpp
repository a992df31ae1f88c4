#include "chain.hpp"

#include <fmt/core.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>

#include "checksums.hpp"
#include "libtorch.hpp"

namespace faltung::python {
namespace {

void* address_of(const ChainPlace& place, const std::vector<std::uintptr_t>& bases,
                 std::size_t repeat) {
  return std::bit_cast<void*>(bases.at(place.base) + place.offset + repeat * place.step);
}

void copy_residual(void* from, const Integers& strides, void* to, const TensorDesc& output) {
  const TensorDesc residual{output.dtype, output.shape, dims_from("the residual", strides)};
  libtorch::Tensor(to, output, Device::cpu()).assign({from, residual, Device::cpu()});
}

using Triple = std::array<std::size_t, 3>;

ChainPlace place_from(const Triple& numbers) { return {numbers[0], numbers[1], numbers[2]}; }

void make_step(ChainStep* self, const Engine& engine, bool prepares_filter, std::string_view text,
               const std::vector<Triple>& places, std::size_t repeats,
               const std::optional<std::pair<Triple, Integers>>& residual,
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
  for (auto plans = plans_.begin(); const ChainStep& step : *steps_) {
    const auto& [pick, prepared] = **plans++;
    for (std::size_t repeat = 0; repeat < step.repeats; ++repeat) {
      Tensors tensors;
      for (auto place = step.places.begin(); const OperandEntry& entry : step.problem.operands())
        tensors.set_address(entry, address_of(*place++, bases, repeat));
      if (prepared) tensors.w = nullptr;
      if (step.residual) {
        copy_residual(address_of(step.residual->first, bases, repeat), step.residual->second,
                      tensors.out, step.problem.output());
      }
      (prepared ? *prepared : pick).run(tensors);
    }
    step.tally->count(pick);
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
      .def(nb::init<std::vector<ChainStep>>())
      .def("new_picks", &Chain::new_picks, WithoutGil())
      .def("with_pick", &Chain::with_pick, WithoutGil())
      .def("run", &Chain::run, WithoutGil())
      .def("note_picks", &Chain::note_picks, WithoutGil());
  module.def("checksums", checksums);
  module.def("prepare_bytes_to_fill", [](std::uintptr_t address, std::int64_t bytes) {
    prepare_to_fill(
        {std::bit_cast<void*>(address), TensorDesc::packed(DType::f32, bytes / 4), Device::cpu()});
  });
}

}  // namespace faltung::python
