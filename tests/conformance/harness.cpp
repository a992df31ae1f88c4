#include "conformance/harness.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <deque>

#include "conformance/contract.hpp"
#include "planner/verify/checker.hpp"
#include "planner/verify/window_probe.hpp"
#include "problem/operands.hpp"
#include "runtime/parallel.hpp"

namespace faltung::test {
namespace {

bool have_same_bits(double first, double second) {
  return std::bit_cast<std::uint64_t>(first) == std::bit_cast<std::uint64_t>(second);
}

// One set of inputs in guarded memory, with the results to expect from it.
class Case {
 public:
  Case(Backend& backend, const Problem& problem, std::uint64_t seed, Data data)
      : backend_(backend),
        problem_(problem),
        edge_((seed + static_cast<int>(data)) % 2 == 0 ? GuardedTensor::Edge::start
                                                       : GuardedTensor::Edge::end),
        operands_(place(draw(problem, data, seed))) {
    for (const OperandEntry& entry : problem.operands()) {
      if (!entry.is_written()) continue;
      outputs_.push_back(
          {entry, problem.options().beta == 0 ? Values() : values_of(operands_, entry.operand),
           Contract(problem_for(problem, entry), data, operands_)});
    }
  }

  /// `other` differs in the image alone. Outputs with the same terms in both must have the same
  /// bits.
  std::string find_change(const Case& other, const Executable& plan) const {
    std::string fault;
    const Values own = run(plan, fault).front();
    const Values others = other.run(plan, fault).front();
    const auto totals = [](const Case& one) -> const Values& {
      return one.outputs_.front().contract.expected().totals;
    };
    for (std::size_t at = 0; at < own.size() && fault.empty(); ++at) {
      if (totals(*this)[at] == totals(other)[at] && !have_same_bits(own[at], others[at])) {
        fault = fmt::format("element {} changes with data outside its window", at);
      }
    }
    return fault;
  }

  std::string find_fault(const Executable& plan) const {
    std::string fault;
    const Results results = run(plan, fault);
    if (fault.empty()) fault = find_breach(results);
    const auto are_same = [](const Values& first, const Values& second) {
      return std::ranges::equal(first, second, have_same_bits);
    };
    if (fault.empty() && problem_.options().math.deterministic &&
        !std::ranges::equal(run(plan, fault), results, are_same)) {
      fault = "two runs differ";
    }
    if (fault.empty() && reads(problem_, Operand::w) && plan.prepared_bytes() > 0) {
      fault = find_fault_when_prepared(plan);
    }
    return fault;
  }

 private:
  struct Output {
    OperandEntry entry;
    Values old;
    Contract contract;
  };
  // One for each output.
  using Results = std::vector<Values>;

  OperandValues place(OperandValues operands) {
    for (const OperandEntry& entry : problem_.operands()) {
      if (entry.is_written()) continue;
      Values& values = values_of(operands, entry.operand);
      const GuardedTensor& input = inputs_.emplace_back(backend_, entry.desc, values, edge_);
      // Read back, since a broadcast keeps only some of the values.
      values = input.values();
      tensors_.set_address(entry, input.data());
    }
    return operands;
  }

  std::string find_breach(const Results& results) const {
    for (std::size_t at = 0; at < results.size(); ++at) {
      if (const std::string fault = outputs_[at].contract.find_breach(results[at]); !fault.empty())
        return at == 0 ? fault : "in a side output, " + fault;
    }
    return "";
  }

  // Whole blocks of the promised alignment, all NaN to begin with.
  GuardedTensor scratch(std::size_t bytes) const {
    const auto blocks = static_cast<std::int64_t>((bytes + 255) / 256);
    return {backend_, TensorDesc::packed(DType::f64, blocks * 32), {}, edge_};
  }

  std::string find_fault_when_prepared(const Executable& plan) const {
    const GuardedTensor prepared = scratch(plan.prepared_bytes());
    const GuardedTensor workspace = scratch(plan.workspace_bytes());
    plan.prepare(tensors_.w, prepared.data(), workspace.data(), backend_.own_stream());
    backend_.synchronize(backend_.own_stream());
    if (!prepared.untouched_outside()) return "it wrote outside the prepared filter";
    std::string fault;
    const Results results = run(plan, fault, prepared.data());
    if (fault.empty()) fault = find_breach(results);
    return fault.empty() ? "" : "with a prepared filter, " + fault;
  }

  // In every other case.
  bool takes_residual_apart(const Executable& plan) const {
    return edge_ == GuardedTensor::Edge::end && plan.reads_residual() &&
           problem_.options().beta != 0 && problem_.pass() <= Pass::backward_data;
  }

  Results run(const Executable& plan, std::string& fault, const void* prepared = nullptr) const {
    const GuardedTensor workspace = scratch(plan.workspace_bytes());
    Tensors tensors = tensors_;
    std::deque<GuardedTensor> written;
    std::optional<GuardedTensor> residual;
    if (const Output& output = outputs_.front(); takes_residual_apart(plan))
      tensors.residual = residual.emplace(backend_, output.entry.desc, output.old, edge_).data();
    for (const auto& [entry, old, contract] : outputs_) {
      tensors.set_address(
          entry,
          written.emplace_back(backend_, entry.desc, residual ? Values() : old, edge_).data());
    }
    if (prepared == nullptr) {
      plan.run(tensors, workspace.data(), backend_.own_stream());
    } else {
      tensors.w = prepared;
      plan.run_prepared(tensors, workspace.data(), backend_.own_stream());
    }
    backend_.synchronize(backend_.own_stream());
    Results results;
    for (const GuardedTensor& output : written) {
      if (!output.untouched_outside()) fault = "it wrote outside an output";
      results.push_back(output.values());
    }
    if (!workspace.untouched_outside()) fault = "it wrote outside the workspace";
    return results;
  }

  Backend& backend_;
  const Problem& problem_;
  GuardedTensor::Edge edge_;
  std::deque<GuardedTensor> inputs_;
  Tensors tensors_;
  OperandValues operands_;
  std::vector<Output> outputs_;
};

// Random data and specks come first. A CPU's tests are bound by the reference and the runs, so
// there the other kinds take turns.
std::deque<Case> make_cases(Backend& backend, const Problem& problem, std::uint64_t seed,
                            Coverage coverage) {
  constexpr std::array others{Data::wide_range, Data::integers,       Data::level,
                              Data::wide_range, Data::spoiled_filter, Data::overflowed};
  const bool takes_turns = backend.device() == Device::cpu() && coverage == Coverage::share;
  std::deque<Case> cases;
  for (const Data data : {Data::random, Data::specks})
    cases.emplace_back(backend, problem, seed, data);
  for (std::size_t turn = 0; turn < others.size(); ++turn) {
    if (!takes_turns || turn == seed % others.size())
      cases.emplace_back(backend, problem, seed + turn, others.at(turn));
  }
  return cases;
}

std::string first_fault(const std::deque<Case>& cases, const Executable& plan, bool keeps_bits) {
  for (const Case& one : cases) {
    if (std::string fault = one.find_fault(plan); !fault.empty()) return fault;
  }
  return keeps_bits ? cases[0].find_change(cases[1], plan) : "";
}

// A kernel is compiled for each config, which takes far longer than checking it. So a share is the
// first and one other.
bool is_in_share(std::size_t place, const Offer& offer, std::uint64_t seed) {
  return place == 0 || place == 1 + seed % (offer.configs.size() - 1);
}

std::vector<const Algorithm*> addresses_of(const Registry& registry) {
  std::vector<const Algorithm*> algorithms;
  for (const auto& algorithm : registry) algorithms.push_back(algorithm.get());
  return algorithms;
}

}  // namespace

std::string find_fault(Backend& backend, const Problem& problem, const Executable& plan,
                       std::uint64_t seed) {
  return first_fault(make_cases(backend, problem, seed, Coverage::all), plan,
                     !problem.options().math.allow_transforms);
}

Harness::Harness(Backend& backend, Registry registry, Coverage coverage)
    : backend_(backend),
      coverage_(coverage),
      algorithms_(addresses_of(registry)),
      bench_(backend, std::move(registry)) {}

std::vector<std::string> Harness::algorithms() const {
  std::vector<std::string> names;
  names.reserve(algorithms_.size());
  for (const Algorithm* algorithm : algorithms_) names.emplace_back(algorithm->name());
  return names;
}

std::vector<ExecutablePtr> Harness::plan_parts(const Config& config) {
  std::vector<ExecutablePtr> parts;
  parts.reserve(config.parts.size());
  for (const Problem& part : config.parts)
    parts.push_back(bench_.planner.choose(part, {.mode = Select::heuristic}).plan);
  return parts;
}

void Harness::check_by_sample(const Problem& problem, std::uint64_t seed) {
  constexpr double most_seconds = 100;
  SCOPED_TRACE(to_string(problem));
  TestTensors test_tensors(backend_, backend_, problem, seed);
  const Checker checker(test_tensors, full_check, seed);
  int checked = 0;
  for (const Algorithm* algorithm : algorithms_) {
    const Offer offer = algorithm->offer(problem);
    if (offer.configs.empty() || offer.configs.front().likely_seconds > most_seconds) continue;
    const Config& config = offer.configs.front();
    const bool is_ours = !algorithm->is_vendors();
    ExecutablePtr plan;
    try {
      plan = algorithm->plan(problem, config, plan_parts(config));
    } catch (const Error&) {
      if (is_ours) throw;
      continue;
    }
    const Memory workspace(backend_, plan->workspace_bytes());
    std::string fault = checker.check(*plan, workspace.data()).reason;
    if (fault.empty()) fault = probe_windows(test_tensors, *plan, workspace.data());
    if (!is_ours && !fault.empty() && bench_.bars(problem, plan)) continue;
    EXPECT_EQ(fault, "") << algorithm->name() << ":" << config.name;
    ++runs_[std::string(algorithm->name())];
    ++checked;
  }
  EXPECT_GT(checked, 0);
}

void Harness::check(const Problem& problem, std::uint64_t seed) {
  check_alone(problem, seed);
  if (problem.pass() == Pass::backward_bias) return;
  Operands operands = operands_of(problem);
  Options options = problem.options();
  // A GPU's kernels for it are those just compiled. A CPU has only the split form.
  const bool sums_bias = problem.pass() == Pass::backward_filter &&
                         (backend_.device() != Device::cpu() || seed % 4 == 0);
  if (sums_bias) operands.bias = {problem.dtype(), problem.y().shape[1], 2};
  if (seed % 8 == 4) options.prologue = {Activation::relu};
  // A slope that is a power of two rounds nothing.
  if (seed % 16 == 12) options.prologue = {Activation::leaky_relu, 0.5};
  if (seed % 8 == 2 && problem.pass() <= Pass::backward_data) {
    constexpr std::array functions{Activation::leaky_relu, Activation::relu6, Activation::hardswish,
                                   Activation::gelu_tanh};
    options.activation = functions[seed / 8 % functions.size()];
  }
  if (const Problem block(problem.pass(), operands, options); block != problem)
    check_alone(block, seed);
}

void Harness::check_alone(const Problem& problem, std::uint64_t seed) {
  struct Subject {
    const Algorithm* algorithm;
    Config config;
    std::vector<ExecutablePtr> parts = {};
    ExecutablePtr plan = nullptr;
    std::string fault = {};
  };
  SCOPED_TRACE(to_string(problem));
  std::vector<Subject> subjects;
  for (const Algorithm* algorithm : algorithms_) {
    const Offer offer = algorithm->offer(problem);
    const bool takes_share = coverage_ == Coverage::share && backend_.device() != Device::cpu() &&
                             !algorithm->is_vendors();
    EXPECT_TRUE(!offer.configs.empty() || !offer.refusal.empty()) << algorithm->name();
    EXPECT_TRUE(!offer.configs.empty() || algorithm->name() != "simple" ||
                block_parts(problem).bias_gradient)
        << offer.refusal;
    for (const Config& config : offer.configs) {
      // The store knows a config by its name alone.
      const Config found = algorithm->find_config(problem, config.name).value_or(Config{"lost"});
      EXPECT_EQ(std::tie(found.name, found.parameters, found.parts, found.deterministic),
                std::tie(config.name, config.parameters, config.parts, config.deterministic));
      if (takes_share && !is_in_share(&config - offer.configs.data(), offer, seed)) continue;
      subjects.push_back({algorithm, config, plan_parts(config)});
    }
  }
  // Only a vendor's library may go back on a config that it offered.
  const auto attempt = [](Subject& subject, const auto& step) {
    try {
      step();
    } catch (const Error& error) {
      subject.plan = nullptr;
      if (!subject.algorithm->is_vendors()) subject.fault = error.what();
    }
  };
  for_each_in_parallel(subjects.size(), [&](std::size_t index) {
    Subject& subject = subjects[index];
    attempt(subject, [&] {
      subject.plan = subject.algorithm->plan(problem, subject.config, subject.parts);
    });
  });

  const std::deque<Case> cases = make_cases(backend_, problem, seed, coverage_);
  for (Subject& subject : subjects) {
    const std::string name(subject.algorithm->name());
    const bool keeps_bits =
        !problem.options().math.allow_transforms && subject.config.deterministic;
    if (subject.plan)
      attempt(subject, [&] { subject.fault = first_fault(cases, *subject.plan, keeps_bits); });
    // We cannot mend a vendor's engine, but the planner must never pick a faulty one.
    if (subject.algorithm->is_vendors() && !subject.fault.empty() &&
        bench_.bars(problem, subject.plan))
      continue;
    EXPECT_EQ(subject.fault, "") << name << ":" << subject.config.name;
    if (!subject.plan) continue;
    ++runs_[name];
    EXPECT_TRUE(name != "simple" || subject.plan->workspace_bytes() == 0);
  }
}

}  // namespace faltung::test
