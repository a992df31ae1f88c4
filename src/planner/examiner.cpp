#include "planner/examiner.hpp"

#include <fmt/core.h>

namespace faltung {
namespace {

// Apart from the small seeds that people give to Plan::verify, so that it sees other data.
constexpr std::uint64_t trial_seed = 0x7ace5eed;
// Tensors so small that this many sets fit the cache are likely to be there in a model too.
constexpr std::size_t most_sets = 8;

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

void Examiner::check(Runner& runner) {
  make_room(runner.plan->workspace_bytes());
  if (!checker_) checker_.emplace(trial_, winner_check, trial_seed);
  const Verdict verdict = checker_->check(*runner.plan, scratch_.data());
  runner.standing.checked = verdict.passed;
  if (verdict.passed) return;
  runner.drop(Outcome::barred, "failed the check: " + verdict.reason);
  site_.telemetry.add(&Statistics::barred);
  site_.log(trial_.problem(),
            fmt::format("barred {}: {}", name_of(runner.standing), runner.standing.reason));
}

}  // namespace faltung
