// What stands behind a PreparedFilter: a plan with its own filter for each problem that it has met.
#include <deque>

#include "bindings.hpp"

namespace faltung::python {
namespace {

class FilterPlans {
 public:
  // Every call has the same filter.
  void run(Engine& engine, const Call& call, std::uintptr_t stream) {
    std::optional<Plan> plan = plan_for(engine, call, stream_at(stream));
    Tensors tensors = call.tensors();
    tensors.w = nullptr;
    without_gil([&] {
      plan->run(tensors, stream_at(stream));
      plan.reset();
    });
  }

 private:
  // Each holds a filter.
  static constexpr std::size_t most_plans = 8;

  // The GIL guards the list. A lock of its own would be held while signal handlers run.
  Plan plan_for(Engine& engine, const Call& call, Stream stream) {
    const Problem& problem = call.problem();
    const auto known = std::ranges::find(plans_, problem, &Plan::problem);
    if (known != plans_.end()) {
      std::rotate(plans_.begin(), known, known + 1);
      return plans_.front();
    }
    Plan plan = without_gil([&] {
      return engine.plan(problem, call.device(), stream).with_filter(call.tensors().w, stream);
    });
    plans_.push_front(plan);
    if (plans_.size() <= most_plans) return plan;
    std::optional<Plan> oldest = std::move(plans_.back());
    plans_.pop_back();
    without_gil([&] { oldest.reset(); });
    return plan;
  }

  // The most recently used first.
  std::deque<Plan> plans_;
};

}  // namespace

void bind_filter_plans(nb::module_& module) {
  nb::class_<FilterPlans>(module, "FilterPlans").def(nb::init<>()).def("run", &FilterPlans::run);
}

}  // namespace faltung::python
