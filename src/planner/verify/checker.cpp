#include "planner/verify/checker.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include "problem/accuracy.hpp"
#include "problem/element.hpp"
#include "problem/layout.hpp"
#include "problem/names.hpp"

namespace faltung {
namespace {

// One element may be this many times further off than the norm allows on average.
constexpr double element_slack = 8;
// Its sums are long and all alike, so a few of them tell.
constexpr std::int64_t least_side_spots = 4;

struct Range {
  double largest;
  double smallest_step;
};

Range range_of(DType dtype) {
  if (dtype == DType::f16) return {65504, 0x1p-24};
  if (dtype == DType::f64) return {std::numeric_limits<double>::max(), 0x1p-1022};
  return {0x1.fep127, 0x1p-126};
}

template <class Element>
void compare_spots(const TestTensor& output, std::span<const Element> memory,
                   const std::vector<Spot>& spots, Verdict& verdict) {
  const auto [largest, smallest_step] = range_of(output.desc.dtype);
  double reference_norm = 0;
  double magnitude_norm = 0;
  for (const Spot& spot : spots) {
    reference_norm = std::hypot(reference_norm, spot.value);
    magnitude_norm = std::hypot(magnitude_norm, spot.magnitude);
  }
  const double typical = reference_norm / std::sqrt(static_cast<double>(spots.size()));
  double error_norm = 0;
  for (const Spot& spot : spots) {
    // Overflow and underflow of the output type are no fault of the algorithm.
    const double result = memory[output.offset_of(spot.index)];
    const double distance =
        std::abs(std::clamp(result, -largest, largest) - std::clamp(spot.value, -largest, largest));
    const double error = distance <= smallest_step ? 0 : distance;
    error_norm = std::hypot(error_norm, error);
    const double scale = std::max({std::abs(spot.value), spot.magnitude, typical});
    if (!(error <= element_slack * verdict.bound * scale) && verdict.reason.empty()) {
      verdict.reason =
          fmt::format("element [{}] is {}, expected {}",
                      fmt::join(spot.index.begin(), spot.index.end(), ", "), result, spot.value);
    }
  }
  // A handful of outputs can all cancel by chance, which leaves no norm to be relative to.
  verdict.error = error_norm == 0 ? 0 : error_norm / std::max(reference_norm, magnitude_norm / 2);
  if (!(verdict.error <= verdict.bound) && verdict.reason.empty()) {
    verdict.reason =
        fmt::format("the error is {:.2e}, expected at most {:.2e}", verdict.error, verdict.bound);
  }
}

// Says what is wrong, if an output is NaN or anything but the outputs has changed. Spoils `memory`.
template <class Element>
std::string check_coverage(const TestTensor& output, std::span<Element> memory) {
  const std::vector<std::byte>& bytes = output.pattern.bytes();
  const std::span pattern(reinterpret_cast<const Element*>(bytes.data()), output.pattern.period());
  const auto is_nan = [](Element element) { return std::isnan(ComputeType<Element>(element)); };
  const auto is_intact = [&](std::size_t begin, std::size_t end) {
    for (std::size_t at = begin; at < end;) {
      const std::size_t phase = at % pattern.size();
      const std::size_t count = std::min(end - at, pattern.size() - phase);
      if (!std::ranges::equal(std::as_bytes(memory.subspan(at, count)),
                              std::as_bytes(pattern.subspan(phase, count)))) {
        return false;
      }
      at += count;
    }
    return true;
  };

  const Reach reach = reach_of(output.desc);
  std::int64_t nans = 0;
  bool intact = false;
  if (const std::int64_t count = output.desc.element_count(); reach.end - reach.begin == count) {
    nans = std::ranges::count_if(memory.subspan(output.origin + reach.begin, count), is_nan);
    intact = is_intact(0, output.origin + reach.begin) &&
             is_intact(output.origin + reach.end, memory.size());
  } else {
    for_each_offset(output.desc, output.origin, [&](auto offset) {
      nans += is_nan(memory[offset]) ? 1 : 0;
      memory[offset] = pattern[offset % pattern.size()];
    });
    intact = is_intact(0, memory.size());
  }
  if (nans > 0) return fmt::format("{} outputs are NaN or were not written", nans);
  return intact ? "" : "memory outside the output was written";
}

}  // namespace

Checker::Checker(const TestTensors& test_tensors, const CheckEffort& effort, std::uint64_t seed)
    : test_tensors_(test_tensors),
      bound_(error_bound(test_tensors.problem()) * effort.share_of_bound) {
  const Problem& problem = test_tensors.problem();
  for (const OperandEntry& entry : problem.operands()) {
    if (!entry.is_written()) continue;
    const bool is_side = entry.role == Role::side_output;
    outputs_.push_back(
        {test_tensors.operand(entry.operand),
         is_side ? fmt::format("in {}, ", name_in(problem.pass(), entry.operand)) : "",
         reference_spots(test_tensors, entry.operand, effort.multiply_adds,
                         is_side ? least_side_spots : effort.least_spots, seed)});
  }
}

Verdict Checker::check(const Executable& plan, void* workspace) const {
  test_tensors_.run_afresh(plan, workspace);
  Verdict verdict;
  verdict.bound = bound_;
  for (const Output& output : outputs_) {
    std::vector<std::byte> bytes = test_tensors_.download(output.tensor);
    Verdict own;
    own.bound = bound_;
    visit_element(output.tensor.desc.dtype, [&]<class Element>(Element) {
      const std::span memory(reinterpret_cast<Element*>(bytes.data()),
                             bytes.size() / sizeof(Element));
      compare_spots<Element>(output.tensor, memory, output.spots, own);
      if (std::string fault = check_coverage(output.tensor, memory); !fault.empty())
        own.reason = std::move(fault);
    });
    verdict.compared_elements += std::ssize(output.spots);
    if (!(own.error <= verdict.error)) verdict.error = own.error;
    if (own.reason.empty()) continue;
    verdict.reason = output.label + own.reason;
    return verdict;
  }
  verdict.passed = true;
  return verdict;
}

}  // namespace faltung
