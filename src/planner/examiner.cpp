#include "planner/examiner.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "planner/window_probe.hpp"
#include "problem/checked.hpp"

namespace faltung {
namespace {

// Apart from the small seeds that people give to Plan::verify, so that it sees other data.
constexpr std::uint64_t trial_seed = 0x7ace5eed;
// Tensors so small that this many sets fit the cache are likely to be there in a model too.
constexpr std::size_t most_sets = 8;
// Each draw is a run, and a filter gradient with a handful of outputs can still be a long one.
constexpr std::int64_t most_draws = 16;
// It is one more output of the same kernel, so a few of its sums tell.
constexpr CheckEffort bias_check{0x1p20, 4, winner_check.share_of_bound};

// A filter gradient's plan, seen as one for the bias gradient that it sums on the way.
class BiasPart final : public Executable {
 public:
  BiasPart(const Executable& plan, const Tensors& tensors) : plan_(plan), tensors_(tensors) {}

  std::size_t workspace_bytes() const override { return plan_.workspace_bytes(); }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    Tensors both = tensors_;
    both.dy = tensors.dy;
    plan_.run_and_sum_bias(both, {tensors.out, 1}, workspace, stream);
  }

 private:
  const Executable& plan_;
  Tensors tensors_;
};

}  // namespace

Examiner::Examiner(const Site& site, const Problem& problem)
    : site_(site),
      budget_(site.workspace.budget(firm_claim_for(problem))),
      trial_(site.backend, site.heap, problem, trial_seed) {}

void Examiner::make_room(std::size_t workspace_bytes) {
  if (workspace_bytes <= scratch_.size()) return;
  scratch_ = {};
  scratch_ = site_.workspace.borrow(workspace_bytes, budget_);
}

Work Examiner::work_of(const Executable& plan, bool prepares_filter) {
  make_room(plan.workspace_bytes());
  try {
    if (!rotation_) rotation_.emplace(site_.backend, site_.heap, trial_).outgrow_cache(most_sets);
  } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): fewer sets still give a time.
  }
  if (!prepares_filter || plan.prepared_bytes() == 0) {
    return [this, &plan](Stream stream) { plan.run(rotation_->next(), scratch_.data(), stream); };
  }
  const Stream own = site_.backend.own_stream();
  const auto filter = std::make_shared<Memory>(site_.heap, plan.prepared_bytes(), own);
  plan.prepare(trial_.tensors().w, filter->data(), scratch_.data(), own);
  site_.backend.synchronize(own);
  return [this, &plan, filter](Stream stream) {
    Tensors tensors = rotation_->next();
    tensors.w = filter->data();
    plan.run_prepared(tensors, scratch_.data(), stream);
  };
}

Verdict Examiner::check_output(const Executable& plan) {
  // The error of a few values varies so much that a coarse kernel can pass one draw by luck.
  const std::int64_t outputs = trial_.problem().output().element_count();
  const std::int64_t draws =
      outputs == 0 ? 1 : std::min(ceil_div(winner_check.least_spots, outputs), most_draws);
  Verdict verdict;
  for (std::int64_t draw = 0; draw < draws; ++draw) {
    if (draws > 1) {
      checker_.reset();
      trial_.redraw(trial_seed + draw);
    }
    if (!checker_) checker_.emplace(trial_, winner_check, trial_seed);
    verdict = checker_->check(plan, scratch_.data());
    if (!verdict.passed) return verdict;
  }
  verdict.reason = probe_windows(trial_, plan, scratch_.data());
  verdict.passed = verdict.reason.empty();
  return verdict;
}

Verdict Examiner::check_bias(const Executable& plan) {
  // Its memory makes room for a second dy.
  rotation_.reset();
  const Problem& problem = trial_.problem();
  const TensorDesc db = TensorDesc::packed(problem.dtype(), problem.y().shape[1]);
  const Trial trial(site_.backend, site_.heap,
                    Problem::backward_bias(problem.y(), db, problem.options()), trial_seed);
  return Checker(trial, bias_check, trial_seed)
      .check(BiasPart(plan, trial_.tensors()), scratch_.data());
}

void Examiner::check(Runner& runner) {
  make_room(runner.plan->workspace_bytes());
  Verdict verdict = check_output(*runner.plan);
  if (verdict.passed && runner.plan->can_sum_bias()) verdict = check_bias(*runner.plan);
  runner.standing.checked_by = verdict.passed ? checker_version : 0;
  if (verdict.passed) return;
  runner.drop(Outcome::barred, "failed the check: " + verdict.reason);
  site_.telemetry.add(&Statistics::barred);
  site_.log(trial_.problem(),
            fmt::format("barred {}: {}", name_of(runner.standing), runner.standing.reason));
}

}  // namespace faltung
