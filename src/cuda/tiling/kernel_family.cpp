#include "cuda/tiling/kernel_family.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "cuda/algorithms/algorithms.hpp"
#include "problem/operands.hpp"

namespace faltung::cuda {
namespace {

// Each costs a compilation of up to a second or two.
constexpr std::size_t most_offered = 6;
constexpr double most_ratio_to_first = 1.5;
// A prediction is seldom this much too long.
constexpr double optimism = 1.25;

std::size_t count_numbers(const Naming& naming) { return std::ranges::count(naming.pattern, '{'); }

std::string name_of(const Naming& naming, const ConfigNumbers& numbers) {
  const std::string name = std::apply(
      [&](auto... values) { return fmt::format(fmt::runtime(naming.pattern), values...); },
      numbers);
  return numbers.at(count_numbers(naming)) == 0 ? name : name + std::string(naming.suffix);
}

std::optional<ConfigNumbers> numbers_named(const Naming& naming, std::string_view name) {
  ConfigNumbers numbers{};
  const char* at = name.data();
  const char* end = at + name.size();
  for (std::size_t index = 0; index < count_numbers(naming); ++index) {
    at = std::find_if(at, end, [](char letter) { return letter >= '0' && letter <= '9'; });
    at = std::from_chars(at, end, numbers.at(index)).ptr;
    if (numbers.at(index) < 1 || numbers.at(index) > naming.most_number) return std::nullopt;
  }
  numbers.at(count_numbers(naming)) = at == end ? 0 : 1;
  return name_of(naming, numbers) == name ? std::optional(numbers) : std::nullopt;
}

Config config_of(const KernelFamily& family, const ConfigNumbers& numbers, double seconds) {
  return {.name = name_of(family.naming(), numbers),
          .parameters = {numbers.begin(), numbers.end()},
          .likely_seconds = seconds,
          .least_seconds = seconds / optimism,
          .has_kernels = family.has_kernels_per_config()};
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

RankedAlgorithm::RankedAlgorithm(Gpu& gpu, std::string_view name, FamilyFor family_for,
                                 BlockParts fusions,
                                 std::initializer_list<std::string_view> other_sources)
    : gpu_(gpu),
      name_(name),
      version_(
          source_version(other_sources, version_with({fmt::format("cuda/algorithms/{}/", name)}))),
      family_for_(std::move(family_for)),
      fusions_(fusions) {}

Offer RankedAlgorithm::make_offer(const Problem& problem) const {
  const GpuLimits limits = gpu_.limits();
  const FamilyOffer offered = family_for_(problem, limits);
  if (const auto* reason = std::get_if<std::string>(&offered)) return refuse(*reason);
  const KernelFamily& family = *std::get<0>(offered);
  const auto rank = [&,
                     bytes = operand_bytes(problem)](const std::vector<ConfigNumbers>& candidates) {
    std::vector<std::pair<double, ConfigNumbers>> all;
    for (const ConfigNumbers& numbers : candidates) {
      const std::optional<CostEstimate> estimate = family.estimate_of(numbers);
      if (estimate && std::ranges::max(numbers) <= family.naming().most_number)
        all.emplace_back(seconds_of(*estimate, bytes, limits), numbers);
    }
    std::ranges::sort(all);
    all.erase(std::ranges::unique(all).begin(), all.end());
    return all;
  };
  const auto ranked = rank(family.candidates());
  if (ranked.empty()) return refuse("none of its tiles fits the problem");
  Offer offer;
  for (const auto& [seconds, numbers] : ranked) {
    if (offer.configs.size() == most_offered || seconds > most_ratio_to_first * ranked[0].first)
      break;
    offer.configs.push_back(config_of(family, numbers, seconds));
  }
  if (const auto lean = rank(family.candidates_without_workspace()); !lean.empty()) {
    Config config = config_of(family, lean[0].second, lean[0].first);
    if (std::ranges::count(offer.configs, config.name, &Config::name) == 0)
      offer.configs.push_back(std::move(config));
  }
  return offer;
}

std::optional<Config> RankedAlgorithm::make_config(const Problem& problem,
                                                   std::string_view name) const {
  const GpuLimits limits = gpu_.limits();
  const FamilyOffer offered = family_for_(problem, limits);
  if (offered.index() != 0) return std::nullopt;
  const KernelFamily& family = *std::get<0>(offered);
  const std::optional<ConfigNumbers> numbers = numbers_named(family.naming(), name);
  if (!numbers) return std::nullopt;
  const std::optional<CostEstimate> estimate = family.estimate_of(*numbers);
  if (!estimate) return std::nullopt;
  return config_of(family, *numbers, seconds_of(*estimate, operand_bytes(problem), limits));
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
  ConfigNumbers numbers{};
  for (std::size_t index = 0; index < numbers.size(); ++index)
    numbers.at(index) = static_cast<int>(config.parameters.at(index));
  return std::get<0>(family_for_(problem, gpu.limits()))->plan(gpu, numbers);
}

}  // namespace faltung::cuda
