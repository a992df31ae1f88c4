#include "planner/tune/test_runner.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "planner/tune/handover.hpp"
#include "planner/verify/window_probe.hpp"
#include "problem/checked.hpp"

namespace faltung {
namespace {

// Apart from the small seeds that people give to Plan::verify, so that it sees other data.
constexpr std::uint64_t test_seed = 0x7ace5eed;
constexpr std::string_view typical = "typical";
// Tensors so small that this many sets fit the cache are likely to be there in a model too.
constexpr std::size_t most_sets = 8;
// Each draw is a run, and a filter gradient with a handful of outputs can still be a long one.
constexpr std::int64_t most_draws = 16;

// The error of a few values varies so much that a coarse kernel can pass one draw by luck.
std::int64_t draws_for(const Problem& problem) {
  const std::int64_t outputs = problem.output().element_count();
  return outputs == 0 ? 1 : std::min(ceil_div(winner_check.least_spots, outputs), most_draws);
}

}  // namespace

void compute_references_ahead(const Problem& problem,
                              const std::shared_ptr<References>& references) {
  TestTensors values(problem, test_seed, references);
  for (std::int64_t draw = 0; draw < draws_for(problem); ++draw) {
    if (draw > 0) values.redraw(test_seed + draw);
    const Checker computes_them(values, winner_check, test_seed);
  }
  compute_probes_ahead(values);
}

TestRunner::TestRunner(const DeviceContext& context, const Problem& problem, const Request& request)
    : context_(context),
      lock_(context.backend.own_stream_mutex()),
      budget_(context.workspace.budget(firm_claim_for(problem))),
      heap_(context, request),
      test_tensors_(context.backend, heap_, problem, test_seed,
                    request.handover == nullptr ? nullptr : request.handover->references) {}

void TestRunner::yield_during(const std::function<void()>& work) {
  // The others get the whole budget.
  scratch_ = {};
  lock_.unlock();
  work();
  lock_.lock();
}

void TestRunner::make_room(std::size_t workspace_bytes) {
  if (workspace_bytes <= scratch_.size()) return;
  scratch_ = {};
  scratch_ = context_.workspace.borrow(heap_, workspace_bytes, budget_);
}

Work TestRunner::work_of(const Executable& plan, bool prepares_filter) {
  make_room(plan.workspace_bytes());
  // The guards of a CPU's transforms have least to do on uniform data, which would flatter them.
  if (context_.backend.device() == Device::cpu() && test_tensors_.filling() != typical) {
    test_tensors_.refill(typical, [](const OperandEntry& entry, std::int64_t elements) {
      return Pattern::typical(entry.desc.dtype, entry.operand, elements, test_seed);
    });
  }
  try {
    if (!rotation_)
      rotation_.emplace(context_.backend, heap_, test_tensors_).outgrow_cache(most_sets);
  } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): fewer sets still give a time.
  }
  if (!prepares_filter || plan.prepared_bytes() == 0) {
    return [this, &plan](Stream stream) { plan.run(rotation_->next(), scratch_.data(), stream); };
  }
  const Stream own = context_.backend.own_stream();
  const auto filter = std::make_shared<Memory>(heap_, plan.prepared_bytes(), own);
  plan.prepare(test_tensors_.tensors().w, filter->data(), scratch_.data(), own);
  context_.backend.synchronize(own);
  return [this, &plan, filter](Stream stream) {
    Tensors tensors = rotation_->next();
    tensors.w = filter->data();
    plan.run_prepared(tensors, scratch_.data(), stream);
  };
}

Verdict TestRunner::verdict_on(const Executable& plan) {
  const std::int64_t draws = draws_for(test_tensors_.problem());
  Verdict verdict;
  for (std::int64_t draw = 0; draw < draws; ++draw) {
    if (draws > 1 || test_tensors_.filling() == typical) {
      checker_.reset();
      test_tensors_.redraw(test_seed + draw);
    }
    if (!checker_) checker_.emplace(test_tensors_, winner_check, test_seed);
    verdict = checker_->check(plan, scratch_.data());
    if (!verdict.passed) return verdict;
  }
  verdict.reason = probe_windows(test_tensors_, plan, scratch_.data());
  verdict.passed = verdict.reason.empty();
  return verdict;
}

void TestRunner::check(CandidateState& candidate) {
  make_room(candidate.plan->workspace_bytes());
  const Verdict verdict = verdict_on(*candidate.plan);
  candidate.record.checked_by = verdict.passed ? checker_version : 0;
  if (!verdict.passed) candidate.drop(Outcome::barred, "failed the check: " + verdict.reason);
  if (candidate.config.has_kernels)
    candidate.record.checked_kernels = {candidate.kernels_for(test_tensors_.problem())};
  if (verdict.passed) return;
  context_.telemetry.add(&Statistics::barred);
  context_.log(test_tensors_.problem(),
               fmt::format("barred {}: {}", name_of(candidate.record), candidate.record.reason));
}

}  // namespace faltung
