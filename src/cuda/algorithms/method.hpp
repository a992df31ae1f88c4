// The frame of an algorithm with many configs: it ranks them all by their predicted time, and
// offers the first few.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "algorithm/algorithm.hpp"
#include "cuda/algorithms/effort.hpp"
#include "faltung/error.hpp"

namespace faltung::cuda {

/// The numbers in a config's name, each from 1 to most_knob, then 1 if the name has the suffix.
using Knobs = std::array<int, 11>;
inline constexpr int most_knob = 1 << 17;

/// How a method's configs are called.
struct Naming {
  /// Such as "tile={}x{}".
  std::string_view pattern;
  std::string_view suffix = {};
};

/// A kernel, for one problem.
class Method {
 public:
  virtual ~Method() = default;
  virtual Naming naming() const = 0;
  /// See Config::has_kernels. Planning must then cost little but its compilations.
  virtual bool has_kernels_per_config() const { return true; }
  /// Those worth a prediction. Not all of them need to run.
  virtual std::vector<Knobs> candidates() const = 0;
  /// The best of these is offered too, however far behind, for when memory is short.
  virtual std::vector<Knobs> candidates_without_workspace() const { return {}; }
  /// Nothing if they cannot run. They may come from a pin, and so be anything.
  virtual std::optional<Effort> effort_of(const Knobs& knobs) const = 0;
  /// For knobs that can run.
  virtual ExecutablePtr plan(Gpu& gpu, const Knobs& knobs) const = 0;
};

/// A method whose effort and plan both come from one draft, which has a member `effort`.
template <class Draft>
class DraftingMethod : public Method {
 public:
  std::optional<Effort> effort_of(const Knobs& knobs) const final {
    const std::optional<Draft> draft = draft_of(knobs);
    return draft ? std::optional(draft->effort) : std::nullopt;
  }

  ExecutablePtr plan(Gpu& gpu, const Knobs& knobs) const final {
    const std::optional<Draft> draft = draft_of(knobs);
    if (!draft) throw Error("the config does not suit the problem");
    return plan_draft(gpu, *draft);
  }

 private:
  virtual std::optional<Draft> draft_of(const Knobs& knobs) const = 0;
  virtual ExecutablePtr plan_draft(Gpu& gpu, const Draft& draft) const = 0;
};

/// A method, or the reason that there is none.
using MethodOffer = std::variant<std::unique_ptr<const Method>, std::string>;

class RankedAlgorithm final : public Algorithm {
 public:
  using MethodFor = std::function<MethodOffer(const Problem&, const GpuLimits&)>;

  RankedAlgorithm(Gpu& gpu, std::string_view name, MethodFor method_for)
      : gpu_(gpu), name_(name), method_for_(std::move(method_for)) {}

  std::string_view name() const override { return name_; }
  Offer offer(const Problem& problem) const override;
  std::optional<Config> find_config(const Problem& problem, std::string_view name) const override;
  std::vector<Compilation> compilations(const Problem& problem,
                                        const Config& config) const override;
  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& parts) const override;

 private:
  ExecutablePtr plan_on(Gpu& gpu, const Problem& problem, const Config& config) const;

  Gpu& gpu_;
  std::string_view name_;
  MethodFor method_for_;
};

}  // namespace faltung::cuda
