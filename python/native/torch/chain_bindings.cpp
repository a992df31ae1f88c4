// Chains and their steps, from Python's tuples.
#include <fmt/core.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "chain_call.hpp"
#include "checksums.hpp"

namespace faltung::python {
namespace {

using PlaceFields = std::array<std::size_t, 3>;
// The type's name, the shape, the strides and the alignment.
using DescFields = std::tuple<std::string, Integers, Integers, int>;
using TermFields = std::tuple<std::string, std::optional<DescFields>, double>;
using FoldingFields = std::tuple<DescFields, DescFields, std::vector<TermFields>, bool,
                                 std::int64_t, Integers, bool, bool>;

ChainPlace place_from(const PlaceFields& fields) { return {fields[0], fields[1], fields[2]}; }

std::vector<ChainPlace> places_from(const std::vector<PlaceFields>& all) {
  std::vector<ChainPlace> places(all.size());
  std::ranges::transform(all, places.begin(), place_from);
  return places;
}

TensorDesc desc_from(const DescFields& fields) {
  const auto& [type, shape, strides, alignment] = fields;
  return {enum_named<DType>("the type", type, {"f64", "f32", "f16", "bf16"}),
          dims_from("the shape", shape), dims_from("the strides", strides), alignment};
}

std::optional<TensorDesc> desc_from(const std::optional<DescFields>& fields) {
  return fields ? std::optional(desc_from(*fields)) : std::nullopt;
}

Folding folding_from(const FoldingFields& fields) {
  const auto& [w, folded, terms, is_transposed, groups, upsample, leaves_filter, has_wide_bias] =
      fields;
  Folding folding{
      desc_from(w),  desc_from(folded), {}, is_transposed, groups, dims_from("upsample", upsample),
      leaves_filter, has_wide_bias};
  for (const auto& [kind, values, number] : terms) {
    folding.terms.push_back(
        {enum_named<ChannelTerm::Kind>("a term", kind, {"add", "sub", "mul", "div", "root"}),
         desc_from(values), number});
  }
  return folding;
}

void make_convolution(ConvolutionStep* self, const Engine& engine, bool prepares_filter,
                      std::string_view text, const std::vector<PlaceFields>& places,
                      const std::optional<std::pair<PlaceFields, DescFields>>& residual,
                      std::shared_ptr<Tally> tally, std::optional<std::size_t> free_offset) {
  ConvolutionStep step{prepares_filter ? engine.with({.prepares_filter = true}) : engine,
                       Problem::parse(text),
                       places_from(places),
                       {},
                       std::move(tally),
                       free_offset};
  if (places.size() != step.problem.operands().size())
    throw InvalidArgument(
        fmt::format("got {} places, expected one for each operand of {}", places.size(), text));
  if (residual) step.residual.emplace(place_from(residual->first), desc_from(residual->second));
  new (self) ConvolutionStep(std::move(step));
}

StreamingPlan plan_norm(Engine& engine, std::string_view device, const DescFields& x,
                        const DescFields& y, std::int64_t groups, double epsilon,
                        const std::optional<DescFields>& scale,
                        const std::optional<DescFields>& shift, std::string_view activation,
                        double slope) {
  return engine.plan(
      Normalization{desc_from(x), desc_from(y), groups, epsilon, desc_from(scale), desc_from(shift),
                    enum_named<Activation>("activation", activation, activation_names), slope},
      Device::parse(device));
}

StreamingPlan plan_channel_norm(Engine& engine, std::string_view device, const DescFields& x,
                                const DescFields& y, std::string_view kind, double epsilon,
                                double factor, const std::optional<DescFields>& scale,
                                const std::optional<DescFields>& shift, std::string_view activation,
                                double slope) {
  return engine.plan(ChannelNorm{desc_from(x),
                                 desc_from(y),
                                 {enum_named<NormKind>("norm", kind, norm_names), epsilon, factor},
                                 desc_from(scale),
                                 desc_from(shift),
                                 enum_named<Activation>("activation", activation, activation_names),
                                 slope},
                     Device::parse(device));
}

// Of x, or of x and x2 joined in time.
StreamingPlan plan_copy(Engine& engine, std::string_view device, const DescFields& x,
                        const std::optional<DescFields>& x2, const DescFields& y) {
  return engine.plan(ImageMap{.x = desc_from(x),
                              .y = desc_from(y),
                              .prologue = {.join = JoinAxis::time},
                              .x2 = desc_from(x2)},
                     Device::parse(device));
}

StreamingPlan plan_mean(Engine& engine, std::string_view device, const DescFields& x,
                        const DescFields& y) {
  return engine.plan(ImageMean{desc_from(x), desc_from(y)}, Device::parse(device));
}

StreamingPlan plan_statistics(Engine& engine, std::string_view device, const DescFields& x,
                              std::int64_t groups) {
  return engine.plan(ImageStatistics{desc_from(x), groups}, Device::parse(device));
}

// The operands are in the order of their slots.
StreamingPlan plan_norm_pass(Engine& engine, std::string_view device,
                             const std::array<std::optional<DescFields>, NormPass::slots>& operands,
                             std::string_view result, std::string_view activation, double slope) {
  NormPass pass{{},
                enum_named<NormPass::Result>("the result", result,
                                             {"activation", "gradient", "input_gradient"}),
                enum_named<Activation>("activation", activation, activation_names),
                slope};
  std::ranges::transform(operands, pass.operands.begin(),
                         [](const auto& one) { return desc_from(one); });
  return engine.plan(pass, Device::parse(device));
}

StreamingPlan plan_layer_norm_gradient(Engine& engine, std::string_view device, const DescFields& x,
                                       const DescFields& dy, const DescFields& dx, double epsilon,
                                       const std::optional<DescFields>& scale) {
  return engine.plan(
      LayerNormGradient{desc_from(x), desc_from(dy), desc_from(dx), epsilon, desc_from(scale)},
      Device::parse(device));
}

StreamingPlan plan_norm_table(Engine& engine, std::string_view device, const Integers& shape,
                              std::int64_t groups, double epsilon,
                              const std::optional<DescFields>& weight,
                              const std::optional<DescFields>& bias) {
  return engine.plan(
      NormTable{dims_from("the shape", shape), groups, epsilon, desc_from(weight), desc_from(bias)},
      Device::parse(device));
}

StreamingPlan plan_gradient_terms(Engine& engine, std::string_view device, const Integers& shape,
                                  std::int64_t groups, bool adds_samples) {
  return engine.plan(NormGradientTerms{dims_from("the shape", shape), groups, adds_samples},
                     Device::parse(device));
}

void make_chain_call(ChainCall* self, const Exchange& exchange, nb::object adopt,
                     const Chain& chain, std::string_view device, const nb::list& inputs,
                     const std::vector<std::tuple<DescFields, std::size_t, std::size_t>>& given) {
  std::vector<ChainValue> values;
  values.reserve(given.size());
  for (const auto& [desc, first, last] : given) values.push_back({desc_from(desc), first, last});
  new (self) ChainCall(exchange, std::move(adopt), chain, Device::parse(device), inputs,
                       std::move(values));
}

StreamingPlan plan_foldings(Engine& engine, std::string_view device,
                            const std::vector<FoldingFields>& all) {
  std::vector<Folding> foldings(all.size());
  std::ranges::transform(all, foldings.begin(), folding_from);
  return engine.plan(foldings, Device::parse(device));
}

void bind_steps(nb::module_& module) {
  nb::class_<ConvolutionStep>(module, "ConvolutionStep")
      .def("__init__", make_convolution, "engine"_a, "prepares_filter"_a, "problem"_a, "places"_a,
           "residual"_a.none(), "tally"_a, "free_offset"_a = nb::none());
  const nb::class_<StreamingPlan> opaque(module, "StreamingPlan");
  nb::class_<StreamingStep>(module, "StreamingStep")
      .def("__init__", [](StreamingStep* self, const StreamingPlan& plan,
                          const std::vector<PlaceFields>& places) {
        new (self) StreamingStep{plan, places_from(places)};
      });
  module.def("plan_norm", plan_norm, "engine"_a, "device"_a, "x"_a, "y"_a, "groups"_a, "epsilon"_a,
             "scale"_a.none(), "shift"_a.none(), "activation"_a, "slope"_a, WithoutGil());
  module.def("plan_channel_norm", plan_channel_norm, "engine"_a, "device"_a, "x"_a, "y"_a, "kind"_a,
             "epsilon"_a, "factor"_a, "scale"_a.none(), "shift"_a.none(), "activation"_a, "slope"_a,
             WithoutGil());
  module.def("plan_copy", plan_copy, "engine"_a, "device"_a, "x"_a, "x2"_a.none(), "y"_a,
             WithoutGil());
  module.def("plan_statistics", plan_statistics, WithoutGil());
  module.attr("NORM_PASS_SLOTS") =
      std::vector<std::string>(NormPass::slot_names.begin(), NormPass::slot_names.end());
  module.def("plan_norm_pass", plan_norm_pass, WithoutGil());
  module.def("plan_layer_norm_gradient", plan_layer_norm_gradient, "engine"_a, "device"_a, "x"_a,
             "dy"_a, "dx"_a, "epsilon"_a, "scale"_a.none(), WithoutGil());
  module.def("plan_norm_table", plan_norm_table, "engine"_a, "device"_a, "shape"_a, "groups"_a,
             "epsilon"_a, "weight"_a.none(), "bias"_a.none(), WithoutGil());
  module.def("plan_gradient_terms", plan_gradient_terms, WithoutGil());
  module.def("plan_mean", plan_mean, WithoutGil());
  module.def("plan_foldings", plan_foldings, WithoutGil());
}

}  // namespace

void bind_chains(nb::module_& module) {
  bind_steps(module);
  const nb::class_<Plan> plan(module, "Plan");
  nb::class_<Chain>(module, "Chain")
      .def("__init__",
           [](Chain* self, const Exchange& exchange, std::string_view device,
              std::vector<ChainStep> steps, std::size_t begin, std::size_t end, std::size_t slices,
              const std::vector<StepRange>& sequences) {
             new (self) Chain(exchange, Device::parse(device), std::move(steps),
                              {begin, end, slices}, sequences);
           })
      .def_prop_ro("workspace_bytes", &Chain::workspace_bytes)
      .def_prop_ro("bytes_with_workspace", &Chain::bytes_with_workspace)
      .def("new_picks", &Chain::new_picks, WithoutGil())
      .def("with_pick", &Chain::with_pick, "step"_a, "pick"_a.none(), "filter"_a, WithoutGil())
      .def(
          "run",
          [](const Chain& chain, const std::vector<std::uintptr_t>& bases,
             const std::array<std::size_t, 3>& shared) {
            chain.run(bases, {shared[0], shared[1], shared[2]});
          },
          WithoutGil())
      .def("note_picks", &Chain::note_picks, WithoutGil());
  nb::class_<ChainCall>(module, "ChainCall")
      .def("__init__", make_chain_call)
      .def("run", &ChainCall::run)
      .def("note_picks", &ChainCall::note_picks);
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
