#include "cuda/algorithms/method.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "problem/operands.hpp"

namespace faltung::cuda {
namespace {

// Each costs a compilation of up to a second or two.
constexpr std::size_t most_offered = 6;
constexpr double most_ratio_to_first = 1.5;
// A prediction is seldom this much too long.
constexpr double optimism = 1.25;

std::size_t count_numbers(const Naming& naming) { return std::ranges::count(naming.pattern, '{'); }

std::string name_of(const Naming& naming, const Knobs& knobs) {
  const std::string name = std::apply(
      [&](auto... values) { return fmt::format(fmt::runtime(naming.pattern), values...); }, knobs);
  return knobs.at(count_numbers(naming)) == 0 ? name : name + std::string(naming.suffix);
}

std::optional<Knobs> knobs_named(const Naming& naming, std::string_view name) {
  Knobs knobs{};
  const char* at = name.data();
  const char* end = at + name.size();
  for (std::size_t index = 0; index < count_numbers(naming); ++index) {
    at = std::find_if(at, end, [](char letter) { return letter >= '0' && letter <= '9'; });
    at = std::from_chars(at, end, knobs.at(index)).ptr;
    if (knobs.at(index) < 1 || knobs.at(index) > most_knob) return std::nullopt;
  }
  knobs.at(count_numbers(naming)) = at == end ? 0 : 1;
  return name_of(naming, knobs) == name ? std::optional(knobs) : std::nullopt;
}

Config config_of(const Method& method, const Knobs& knobs, double seconds) {
  return {.name = name_of(method.naming(), knobs),
          .parameters = {knobs.begin(), knobs.end()},
          .likely_seconds = seconds,
          .least_seconds = seconds / optimism,
          .has_kernels = method.has_kernels_per_config()};
}

// Notes what a plan would load. Such a plan cannot run.
class ListingGpu final : public Gpu {
 public:
  explicit ListingGpu(Gpu& real) : real_(real) {}

  GpuLimits limits() const override { return real_.limits(); }

  Kernel load(const KernelSpec& spec) override {
    compilations.push_back({source_of(spec), [&gpu = real_, spec] { gpu.load(spec); }});
    return {};
  }

  TensorMapper mapper_for(const TileSpec& /*spec*/) override { return {}; }

  std::vector<Compilation> compilations;

 private:
  Gpu& real_;
};

}  // namespace

Offer RankedAlgorithm::offer(const Problem& problem) const {
  const GpuLimits limits = gpu_.limits();
  const MethodOffer offered = method_for_(problem, limits);
  if (const auto* reason = std::get_if<std::string>(&offered)) return refuse(*reason);
  const Method& method = *std::get<0>(offered);
  const auto rank = [&, bytes = operand_bytes(problem)](const std::vector<Knobs>& candidates) {
    std::vector<std::pair<double, Knobs>> all;
    for (const Knobs& knobs : candidates) {
      const std::optional<Effort> effort = method.effort_of(knobs);
      if (effort && std::ranges::max(knobs) <= most_knob)
        all.emplace_back(seconds_of(*effort, bytes, limits), knobs);
    }
    std::ranges::sort(all);
    all.erase(std::ranges::unique(all).begin(), all.end());
    return all;
  };
  const auto ranked = rank(method.candidates());
  if (ranked.empty()) return refuse("none of its tiles fits the problem");
  Offer offer;
  for (const auto& [seconds, knobs] : ranked) {
    if (offer.configs.size() == most_offered || seconds > most_ratio_to_first * ranked[0].first)
      break;
    offer.configs.push_back(config_of(method, knobs, seconds));
  }
  if (const auto lean = rank(method.candidates_without_workspace()); !lean.empty()) {
    Config config = config_of(method, lean[0].second, lean[0].first);
    if (std::ranges::count(offer.configs, config.name, &Config::name) == 0)
      offer.configs.push_back(std::move(config));
  }
  return offer;
}

std::optional<Config> RankedAlgorithm::find_config(const Problem& problem,
                                                   std::string_view name) const {
  const GpuLimits limits = gpu_.limits();
  const MethodOffer offered = method_for_(problem, limits);
  if (offered.index() != 0) return std::nullopt;
  const Method& method = *std::get<0>(offered);
  const std::optional<Knobs> knobs = knobs_named(method.naming(), name);
  if (!knobs) return std::nullopt;
  const std::optional<Effort> effort = method.effort_of(*knobs);
  if (!effort) return std::nullopt;
  return config_of(method, *knobs, seconds_of(*effort, operand_bytes(problem), limits));
}

std::vector<Compilation> RankedAlgorithm::compilations(const Problem& problem,
                                                       const Config& config) const {
  ListingGpu gpu(gpu_);
  plan_on(gpu, problem, config);
  return std::move(gpu.compilations);
}

ExecutablePtr RankedAlgorithm::plan(const Problem& problem, const Config& config,
                                    const std::vector<ExecutablePtr>& /*parts*/) const {
  return plan_on(gpu_, problem, config);
}

ExecutablePtr RankedAlgorithm::plan_on(Gpu& gpu, const Problem& problem,
                                       const Config& config) const {
  Knobs knobs{};
  for (std::size_t index = 0; index < knobs.size(); ++index)
    knobs.at(index) = static_cast<int>(config.parameters.at(index));
  return std::get<0>(method_for_(problem, gpu.limits()))->plan(gpu, knobs);
}

}  // namespace faltung::cuda
