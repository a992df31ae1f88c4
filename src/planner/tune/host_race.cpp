#include "planner/tune/host_race.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "planner/tune/handover.hpp"
#include "planner/tune/test_runner.hpp"
#include "planner/tune/timing.hpp"
#include "runtime/callback_scope.hpp"

namespace faltung {
namespace {

// In a tie ours stays, since it needs no further check.
constexpr double winning_ratio = 0.99;
// Plain sums that would take this many times the pick's time at the device's peak are not run. They
// can take minutes, and all the memory.
constexpr double unreachable_ratio = 2;
// A disturbed time that might hide this much of a lead has to be taken again.
constexpr double retiming_ratio = 1.25;
// The race is one step, so between a program's calls each side is sampled for this long.
constexpr double sliced_seconds = 0.02;

class HostPlan final : public Executable {
 public:
  HostPlan(std::shared_ptr<const HostKernel> host, Problem problem, Device device)
      : host_(std::move(host)), problem_(std::move(problem)), device_(device) {}

  HostKernel::Run bind(const Tensors& tensors, bool keeps_results) const {
    const CallbackScope binding;
    try {
      return [run = host_->bind(problem_, tensors, device_, keeps_results)](Stream stream) {
        const CallbackScope running;
        run(stream);
      };
    } catch (const Error& error) {
      throw HostRefusal(error.what());
    }
  }

  void run(const Tensors& tensors, void* /*workspace*/, Stream stream) const override {
    bind(tensors, true)(stream);
  }

 private:
  std::shared_ptr<const HostKernel> host_;
  Problem problem_;
  Device device_;
};

// Runs as the framework would: bound ahead, and without a copy of its results.
class TimedHostPlan final : public Executable {
 public:
  explicit TimedHostPlan(const HostPlan& plan) : plan_(plan) {}

  void run(const Tensors& tensors, void* /*workspace*/, Stream stream) const override {
    HostKernel::Run& bound = runs_[tensors.out];
    if (!bound) bound = plan_.bind(tensors, false);
    bound(stream);
  }

 private:
  const HostPlan& plan_;
  mutable std::map<const void*, HostKernel::Run> runs_;
};

// On the caller's stream, since a framework's allocator keeps what it frees for the same stream.
class CheckedHostPlan final : public Executable {
 public:
  CheckedHostPlan(const HostPlan& plan, Backend& backend, Stream callers)
      : plan_(plan), backend_(backend), callers_(callers) {}

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    backend_.synchronize(stream);
    plan_.run(tensors, workspace, callers_);
    backend_.synchronize(callers_);
  }

 private:
  const HostPlan& plan_;
  Backend& backend_;
  Stream callers_;
};

bool is_host(const CandidateRecord& record) { return record.algorithm == host_algorithm; }

bool beats(const CandidateRecord& host, const CandidateRecord& own) {
  return host.outcome == Outcome::timed && host.seconds < winning_ratio * own.seconds;
}

// The engine's record, and then the host's.
std::vector<CandidateRecord> time_both(const DeviceContext& context, const Problem& problem,
                                       const Request& request, const Pick& pick,
                                       const HostPlan& plan) {
  if (request.is_beside_capture) throw Error("not timed: a graph was being captured");
  const Stream stream = request.busy_stream.value_or(Stream{});
  TestRunner runner(context, problem, request);
  CandidateRecord own = pick.record;
  CandidateState host{{.algorithm = std::string(host_algorithm), .outcome = Outcome::timed}};
  const TimedHostPlan timed(plan);
  std::vector<Timing> timings;
  try {
    timings = time_as_calls(context.backend,
                            {runner.work_of(*pick.plan, false), runner.work_of(timed, false)},
                            stream, request.slices == nullptr ? infinity : sliced_seconds);
  } catch (...) {
    context.backend.synchronize(stream);
    throw;
  }
  // A step may be bound by the host, so ours has to repay its further launches too.
  own.seconds = timings[0].seconds + std::max(0.0, timings[0].queueing - timings[1].queueing);
  host.record.seconds = timings[1].seconds;
  const std::size_t loser = beats(host.record, own) ? 0 : 1;
  own.is_disturbed = timings[loser].at_best * retiming_ratio < timings[1 - loser].seconds;
  if (loser == 0) {
    host.plan = std::make_shared<CheckedHostPlan>(plan, context.backend, stream);
    runner.check(host);
    host.record.seconds = timings[1].seconds;
  }
  return {std::move(own), std::move(host.record)};
}

}  // namespace

bool races_host(const Problem& problem, const Request& request) {
  return request.host && request.pin.empty() && !problem.options().math.deterministic &&
         !is_empty(problem);
}

Pick untuned_host(const DeviceContext& context, const Problem& problem, const Request& request) {
  return {.record = {.algorithm = std::string(host_algorithm)},
          .plan = std::make_shared<const HostPlan>(request.host, problem, context.backend.device()),
          .is_untuned = true};
}

void race_host(const DeviceContext& context, Rankings& rankings, const Problem& problem,
               const Request& request, Pick& pick) {
  if (!races_host(problem, request)) return;
  const auto pass_over = [&](std::string reason) {
    pick.rival = {.algorithm = std::string(host_algorithm), .reason = std::move(reason)};
  };
  const double width = double(size_of(problem.dtype())) / 2;
  const double peak = context.backend.flops_per_second() / width / width;
  if (problem.flops() / peak > unreachable_ratio * pick.record.seconds)
    return pass_over("not timed: plain sums cannot come near the pick");

  RankingKey key = rankings.key_of(problem, request);
  key.layer.pin = fmt::format("{}({})", host_algorithm, request.host->name);
  const bool may_time = request.may_time();
  const auto serves = [&](const Ranking& ranking) {
    const std::vector<CandidateRecord>& two = ranking.candidates;
    return two.size() == 2 && is_host(two[1]) && name_of(two[0]) == name_of(pick.record) &&
           (!may_time || !is_in_doubt(two)) && (!beats(two[1], two[0]) || is_checked(two[1]));
  };
  RankingPtr ranking = rankings.exact(key, request, serves);
  if (ranking && !serves(*ranking)) ranking = nullptr;
  if (!ranking && (pick.is_estimated || request.is_deferred))
    ranking = rankings.near(key, problem, request, serves);
  const auto plan =
      std::make_shared<const HostPlan>(request.host, problem, context.backend.device());
  if (!ranking) {
    if (!may_time) return;
    std::vector<CandidateRecord> both;
    try {
      on_device(context, problem, request,
                [&](const Request& now) { both = time_both(context, problem, now, pick, *plan); });
    } catch (const Error& error) {
      // The next step may get a thread that suits the host's kernel.
      pick.is_provisional |= request.handover != nullptr;
      return pass_over(error.what());
    }
    ranking = rankings.keep({key, std::max(request.mode, Select::tune), std::move(both)});
  }
  if (may_time || request.is_deferred) pick.is_provisional |= is_in_doubt(ranking->candidates);

  const CandidateRecord& own = ranking->candidates[0];
  CandidateRecord host = ranking->candidates[1];
  if (ranking->key == key) {
    pick.record.seconds = own.seconds;
    pick.is_estimated = false;
  } else if (own.seconds > 0) {
    host.seconds *= pick.record.seconds / own.seconds;
  }
  pick.rival = std::move(host);
  if (!beats(ranking->candidates[1], own)) return;
  std::swap(pick.record, *pick.rival);
  pick.plan = plan;
  pick.origin = fmt::format("over {}, picked {}", name_of(*pick.rival), pick.origin);
}

}  // namespace faltung
