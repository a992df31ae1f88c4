// An algorithm with many configs: it ranks them all by their predicted time, and
// offers the first few.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "algorithm/algorithm.hpp"
#include "cuda/tiling/cost_estimate.hpp"
#include "faltung/error.hpp"

namespace faltung::cuda {

/// The numbers in a config's name, each from 1 to Naming::most_number, then 1 if it has the suffix.
using ConfigNumbers = std::array<int, 11>;

/// How a family's configs are called.
struct Naming {
  /// Such as "tile={}x{}".
  std::string_view pattern;
  std::string_view suffix = {};
  int most_number = 1 << 17;
};

/// The configs of one kernel template, for one problem.
class KernelFamily {
 public:
  virtual ~KernelFamily() = default;
  virtual Naming naming() const = 0;
  /// See Config::has_kernels. Planning must then cost little but its compilations.
  virtual bool has_kernels_per_config() const { return true; }
  /// Those worth a prediction. Not all of them need to run.
  virtual std::vector<ConfigNumbers> candidates() const = 0;
  /// The best of these is offered too, however far behind, for when memory is short.
  virtual std::vector<ConfigNumbers> candidates_without_workspace() const { return {}; }
  /// Nothing if they cannot run. They may come from a pin, and so be anything.
  virtual std::optional<CostEstimate> estimate_of(const ConfigNumbers& numbers) const = 0;
  /// For numbers that can run.
  virtual ExecutablePtr plan(Gpu& gpu, const ConfigNumbers& numbers) const = 0;
};

/// `Params` consists of ints, in the order of the numbers in a name. The estimate and the plan both
/// come from one `Layout`, which has a member `estimate`.
template <class Params, class Layout>
class KernelFamilyOf : public KernelFamily {
 public:
  std::vector<ConfigNumbers> candidates() const final { return numbers_of(configs()); }
  std::vector<ConfigNumbers> candidates_without_workspace() const final {
    return numbers_of(configs_without_workspace());
  }

  std::optional<CostEstimate> estimate_of(const ConfigNumbers& numbers) const final {
    const std::optional<Layout> layout = layout_of(params_of(numbers));
    return layout ? std::optional(layout->estimate) : std::nullopt;
  }

  ExecutablePtr plan(Gpu& gpu, const ConfigNumbers& numbers) const final {
    const std::optional<Layout> layout = layout_of(params_of(numbers));
    if (!layout) throw Error("the config does not suit the problem");
    return plan_layout(gpu, *layout);
  }

 private:
  static constexpr std::size_t count = sizeof(Params) / sizeof(int);
  static_assert(std::has_unique_object_representations_v<Params> &&
                count <= ConfigNumbers().size());

  virtual std::vector<Params> configs() const = 0;
  virtual std::vector<Params> configs_without_workspace() const { return {}; }
  virtual std::optional<Layout> layout_of(const Params& params) const = 0;
  virtual ExecutablePtr plan_layout(Gpu& gpu, const Layout& layout) const = 0;

  static std::vector<ConfigNumbers> numbers_of(const std::vector<Params>& configs) {
    std::vector<ConfigNumbers> all(configs.size());
    for (std::size_t at = 0; at < all.size(); ++at)
      std::ranges::copy(std::bit_cast<std::array<int, count>>(configs[at]), all[at].begin());
    return all;
  }

  static Params params_of(const ConfigNumbers& numbers) {
    std::array<int, count> own{};
    std::copy_n(numbers.begin(), count, own.begin());
    return std::bit_cast<Params>(own);
  }
};

/// A family, or the reason that there is none.
using FamilyOffer = std::variant<std::unique_ptr<const KernelFamily>, std::string>;

class RankedAlgorithm final : public Algorithm {
 public:
  using FamilyFor = std::function<FamilyOffer(const Problem&, const GpuLimits&)>;

  /// Its sources are those in the folder of its name, and `other_sources`.
  RankedAlgorithm(Gpu& gpu, std::string_view name, FamilyFor family_for, BlockParts fusions = {},
                  std::initializer_list<std::string_view> other_sources = {});

  std::string_view name() const override { return name_; }
  std::string version() const override { return version_; }
  BlockParts fusions() const override { return fusions_; }
  Offer make_offer(const Problem& problem) const override;
  std::optional<Config> make_config(const Problem& problem, std::string_view name) const override;
  std::vector<Compilation> compilations(const Problem& problem,
                                        const Config& config) const override;
  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& parts) const override;

 private:
  ExecutablePtr plan_on(Gpu& gpu, const Problem& problem, const Config& config) const;

  Gpu& gpu_;
  std::string_view name_;
  std::string version_;
  FamilyFor family_for_;
  BlockParts fusions_;
};

}  // namespace faltung::cuda
