// What stands behind a PreparedFilter: a plan with its own filter for each problem that it has met.
#include <deque>

#include "bindings.hpp"

namespace faltung::python {
namespace {

TensorDesc with_alignment(const Tensor& tensor) {
  TensorDesc desc = tensor.desc;
  const auto bits = std::bit_cast<std::uintptr_t>(tensor.data) | TensorDesc::full_alignment;
  desc.alignment = 1 << std::countr_zero(bits);
  return desc;
}

class FilterPlans {
 public:
  // Every call has the same `w`. With `output_padding` the convolution is transposed.
  void run(Engine& engine, const Array& x, const Array& w, const Array* bias, const Array& y,
           const Options& options, const std::optional<Integers>& output_padding,
           std::uintptr_t stream) {
    const Device device = y.tensor.device;
    for (const auto& [name, input] : {std::pair("x", &x), {"w", &w}, {"bias", bias}}) {
      if (input == nullptr || input->tensor.device == device) continue;
      throw InvalidArgument(std::string(name) + " is on " + to_string(input->tensor.device) +
                            ", expected " + to_string(device) + " like the output");
    }
    Operands operands{with_alignment(x.tensor), with_alignment(w.tensor), with_alignment(y.tensor)};
    if (bias != nullptr) operands.bias = with_alignment(bias->tensor);
    const Problem problem =
        output_padding
            ? Problem::transposed(operands, options, dims_from("output_padding", *output_padding))
            : Problem(Pass::forward, operands, options);
    Tensors tensors{.bias = bias == nullptr ? nullptr : bias->tensor.data, .out = y.tensor.data};
    (output_padding ? tensors.dy : tensors.x) = x.tensor.data;
    std::optional<Plan> plan = plan_for(engine, problem, w.tensor, stream_at(stream));
    without_gil([&] {
      plan->run(tensors, stream_at(stream));
      plan.reset();
    });
  }

 private:
  // Each holds a filter.
  static constexpr std::size_t most_plans = 8;

  // The GIL guards the list. A lock of its own would be held while signal handlers run.
  Plan plan_for(Engine& engine, const Problem& problem, const Tensor& w, Stream stream) {
    const auto known = std::ranges::find(plans_, problem, &Plan::problem);
    if (known != plans_.end()) {
      std::rotate(plans_.begin(), known, known + 1);
      return plans_.front();
    }
    Plan plan = without_gil(
        [&] { return engine.plan(problem, w.device, stream).with_filter(w.data, stream); });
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
  nb::class_<FilterPlans>(module, "FilterPlans")
      .def(nb::init<>())
      .def("run", &FilterPlans::run, "engine"_a, "x"_a, "w"_a, "bias"_a.none(), "y"_a, "options"_a,
           "output_padding"_a.none(), "stream"_a);
}

}  // namespace faltung::python
