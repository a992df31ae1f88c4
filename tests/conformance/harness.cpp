#include "conformance/harness.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <random>

#include "planner/checker.hpp"
#include "problem/operands.hpp"
#include "runtime/parallel.hpp"
#include "support/reference.hpp"

namespace faltung::test {
namespace {

// Written out here, apart from the library's table, so that loosening that one fails these tests.
double bound_of(const Problem& problem) {
  const MathPolicy& math = problem.options().math;
  const std::array bounds{1e-12, math.allow_tf32 ? 1e-3 : 1e-5,
                          math.allow_half_accumulation ? 1e-2 : 1e-3, 5e-3};
  return bounds[static_cast<std::size_t>(problem.dtype())];
}

bool is_exact_on_integers(const Problem& problem) {
  const Options& options = problem.options();
  return options.activation <= Activation::relu && options.alpha == std::round(options.alpha) &&
         options.beta == std::round(options.beta);
}

// These multiply by zeros under allow_transforms, but round no more for it.
bool stays_exact(std::string_view algorithm) {
  return algorithm == "depthwise" || algorithm == "toeplitz" || algorithm == "grouped" ||
         algorithm == "dense" || algorithm == "thin" || algorithm == "pointwise" ||
         algorithm == "cublaslt";
}

// One set of inputs in guarded memory, with the results to expect from it.
class Case {
 public:
  Case(Backend& backend, const Problem& problem, std::uint64_t seed, bool integers)
      : backend_(backend),
        problem_(problem),
        edge_(seed % 2 == 0 ? GuardedTensor::Edge::start : GuardedTensor::Edge::end),
        integers_(integers) {
    std::mt19937_64 random(seed);
    OperandValues operands;
    const std::array members{&operands.x, &operands.w, &operands.y, &operands.bias};
    for (const Operand operand : all_operands) {
      const TensorDesc* desc = find_operand(problem, operand);
      if (desc == nullptr) continue;
      Values& values = *members[static_cast<std::size_t>(operand)];
      values.resize(desc->element_count());
      for (double& value : values) {
        const double real = static_cast<double>(random() >> 11U) * 0x1p-52 - 1;
        value = integers ? std::round(real * 1.5) : round_to(desc->dtype, real);
      }
      if (reads(problem, operand)) {
        const GuardedTensor& input = inputs_.emplace_back(backend, *desc, values, edge_);
        // Read back, since a broadcast keeps only some of the values.
        values = input.values();
        tensors_.*input_slot(operand) = input.data();
      } else if (problem.options().beta != 0) {
        old_output_ = values;
      }
    }
    expected_ = reference(problem, operands);
    if (problem.pass() != Pass::backward_filter) return;
    const TensorDesc db{problem.dtype(), problem.y().shape[1], 2};
    operands.bias.assign(db.element_count(), 1);
    if (problem.options().beta != 0) old_bias_ = operands.bias;
    expected_bias_ =
        reference(Problem::backward_bias(problem.y(), db, problem.options()), operands);
  }

  bool has_integers() const { return integers_; }

  std::string find_fault(const Executable& plan) const {
    std::string fault;
    const Values result = run(plan, fault);
    if (fault.empty()) fault = compare(result, expected_);
    if (fault.empty() && problem_.options().math.deterministic && run(plan, fault) != result) {
      fault = "two runs differ";
    }
    if (fault.empty() && reads(problem_, Operand::w) && plan.prepared_bytes() > 0) {
      fault = find_fault_when_prepared(plan);
    }
    if (fault.empty() && plan.can_sum_bias()) fault = find_fault_with_bias(plan);
    return fault;
  }

 private:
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
    const Values result = run(plan, fault, prepared.data());
    if (fault.empty()) fault = compare(result, expected_);
    return fault.empty() ? "" : "with a prepared filter, " + fault;
  }

  std::string find_fault_with_bias(const Executable& plan) const {
    const GuardedTensor dw(backend_, problem_.output(), old_output_, edge_);
    const GuardedTensor db(backend_, {problem_.dtype(), problem_.y().shape[1], 2}, old_bias_,
                           edge_);
    const GuardedTensor workspace = scratch(plan.workspace_bytes());
    Tensors tensors = tensors_;
    tensors.out = dw.data();
    plan.run_and_sum_bias(tensors, {db.data(), 2}, workspace.data(), backend_.own_stream());
    backend_.synchronize(backend_.own_stream());
    if (!db.untouched_outside()) return "it wrote outside the bias gradient";
    if (!workspace.untouched_outside()) return "the bias gradient wrote outside the workspace";
    const std::string fault =
        compare(dw.values(), expected_) + compare(db.values(), expected_bias_);
    return fault.empty() ? "" : "with the bias gradient, " + fault;
  }

  Values run(const Executable& plan, std::string& fault, const void* prepared = nullptr) const {
    const GuardedTensor output(backend_, problem_.output(), old_output_, edge_);
    const GuardedTensor workspace = scratch(plan.workspace_bytes());
    Tensors tensors = tensors_;
    tensors.out = output.data();
    if (prepared == nullptr) {
      plan.run(tensors, workspace.data(), backend_.own_stream());
    } else {
      tensors.w = prepared;
      plan.run_prepared(tensors, workspace.data(), backend_.own_stream());
    }
    backend_.synchronize(backend_.own_stream());
    if (!output.untouched_outside()) fault = "it wrote outside the output";
    if (!workspace.untouched_outside()) fault = "it wrote outside the workspace";
    return output.values();
  }

  std::string compare(const Values& result, const Expectation& expected) const {
    const auto norm = [](const Values& values) {
      double sum = 0;
      for (const double value : values) sum += value * value;
      return std::sqrt(sum);
    };
    const double bound = bound_of(problem_);
    const double typical = norm(expected.magnitudes) / std::sqrt(double(result.size()));
    const double underflow = problem_.dtype() == DType::f16 ? 0x1p-24 : 0;
    Values errors(result.size());
    for (std::size_t at = 0; at < result.size(); ++at) {
      const double wanted = expected.values[at];
      const double magnitude = expected.magnitudes[at];
      errors[at] = std::max(std::abs(result[at] - wanted) - underflow, 0.0);
      // Sums this far below 256 stay exact in bf16, in whatever order they are added.
      const bool exact = integers_ && magnitude < 32;
      const double limit = exact ? 0 : 8 * bound * std::max({std::abs(wanted), magnitude, typical});
      if (!(errors[at] <= limit))
        return fmt::format("element {} is {}, expected {}", at, result[at], wanted);
    }
    // A few outputs may all cancel by chance; only then do the terms set the scale.
    const double scale = std::max(norm(expected.values), norm(expected.magnitudes) / 2);
    if (norm(errors) <= bound * scale) return "";
    return fmt::format("the error is {:.2e}, expected at most {:.0e}", norm(errors) / scale, bound);
  }

  Backend& backend_;
  const Problem& problem_;
  GuardedTensor::Edge edge_;
  bool integers_;
  std::deque<GuardedTensor> inputs_;
  Tensors tensors_;
  Values old_output_;
  Expectation expected_;
  Values old_bias_;
  Expectation expected_bias_;
};

std::deque<Case> make_cases(Backend& backend, const Problem& problem, std::uint64_t seed,
                            bool some_plan_is_exact) {
  std::deque<Case> cases;
  cases.emplace_back(backend, problem, seed, false);
  if (some_plan_is_exact && is_exact_on_integers(problem))
    cases.emplace_back(backend, problem, seed + 1, true);
  return cases;
}

std::string first_fault(const std::deque<Case>& cases, const Executable& plan, bool is_exact) {
  for (const Case& one : cases) {
    if (one.has_integers() && !is_exact) continue;
    if (std::string fault = one.find_fault(plan); !fault.empty()) return fault;
  }
  return "";
}

// A kernel is compiled for each config, which takes far longer than checking it. So the first and
// one other stand for the offer.
bool is_left_out(std::size_t place, const Offer& offer, std::uint64_t seed) {
  return place > 0 && place != 1 + seed % (offer.configs.size() - 1);
}

std::vector<const Algorithm*> addresses_of(const Registry& registry) {
  std::vector<const Algorithm*> algorithms;
  for (const auto& algorithm : registry) algorithms.push_back(algorithm.get());
  return algorithms;
}

}  // namespace

std::string find_fault(Backend& backend, const Problem& problem, const Executable& plan,
                       std::uint64_t seed) {
  const bool is_exact = !problem.options().math.allow_transforms;
  return first_fault(make_cases(backend, problem, seed, is_exact), plan, is_exact);
}

Harness::Harness(Backend& backend, Registry registry)
    : backend_(backend),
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
  const Trial trial(backend_, backend_, problem, seed);
  const Checker checker(trial, full_check, seed);
  int checked = 0;
  for (const Algorithm* algorithm : algorithms_) {
    const Offer offer = algorithm->offer(problem);
    if (offer.configs.empty() || offer.configs.front().likely_seconds > most_seconds) continue;
    const Config& config = offer.configs.front();
    const bool is_ours = !is_vendors(algorithm->name());
    ExecutablePtr plan;
    try {
      plan = algorithm->plan(problem, config, plan_parts(config));
    } catch (const Error&) {
      if (is_ours) throw;
      continue;
    }
    const Memory workspace(backend_, plan->workspace_bytes());
    const std::string fault = checker.check(*plan, workspace.data()).reason;
    if (!is_ours && !fault.empty() && bench_.bars(problem, plan)) continue;
    EXPECT_EQ(fault, "") << algorithm->name() << ":" << config.name;
    ++runs_[std::string(algorithm->name())];
    ++checked;
  }
  EXPECT_GT(checked, 0);
}

void Harness::check(const Problem& problem, std::uint64_t seed) {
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
    const bool compiles = backend_.device() != Device::cpu() && !is_vendors(algorithm->name());
    EXPECT_TRUE(!offer.configs.empty() || !offer.refusal.empty()) << algorithm->name();
    EXPECT_TRUE(!offer.configs.empty() || algorithm->name() != "simple") << offer.refusal;
    for (const Config& config : offer.configs) {
      // The store knows a config by its name alone.
      const Config found = algorithm->find_config(problem, config.name).value_or(Config{"lost"});
      EXPECT_EQ(std::tie(found.name, found.parameters, found.parts, found.deterministic),
                std::tie(config.name, config.parameters, config.parts, config.deterministic));
      if (compiles && is_left_out(&config - offer.configs.data(), offer, seed)) continue;
      subjects.push_back({algorithm, config, plan_parts(config)});
    }
  }
  // Only a vendor's library may go back on a config that it offered.
  const auto attempt = [](Subject& subject, const auto& step) {
    try {
      step();
    } catch (const Error& error) {
      subject.plan = nullptr;
      if (!is_vendors(subject.algorithm->name())) subject.fault = error.what();
    }
  };
  for_each_in_parallel(subjects.size(), [&](std::size_t index) {
    Subject& subject = subjects[index];
    attempt(subject, [&] {
      subject.plan = subject.algorithm->plan(problem, subject.config, subject.parts);
    });
  });

  const auto is_exact = [&](const Subject& subject) {
    return !problem.options().math.allow_transforms || stays_exact(subject.algorithm->name());
  };
  const std::deque<Case> cases =
      make_cases(backend_, problem, seed, std::ranges::any_of(subjects, is_exact));
  for (Subject& subject : subjects) {
    const std::string name(subject.algorithm->name());

    if (subject.plan)
      attempt(subject,
              [&] { subject.fault = first_fault(cases, *subject.plan, is_exact(subject)); });
    // We cannot mend a vendor's engine, but the planner must never pick a faulty one.
    if (is_vendors(name) && !subject.fault.empty() && bench_.bars(problem, subject.plan)) continue;
    EXPECT_EQ(subject.fault, "") << name << ":" << subject.config.name;
    if (!subject.plan) continue;
    ++runs_[name];
    EXPECT_TRUE(name != "simple" || subject.plan->workspace_bytes() == 0);
  }
}

}  // namespace faltung::test
