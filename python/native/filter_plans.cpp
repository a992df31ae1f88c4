// What stands behind a PreparedFilter: a plan with its own filter for each problem that it has met.
#include <deque>
#include <mutex>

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
    plan_for(engine, problem, w.tensor, stream_at(stream)).run(tensors, stream_at(stream));
  }

 private:
  // Each holds a filter.
  static constexpr std::size_t most_plans = 8;

  Plan plan_for(Engine& engine, const Problem& problem, const Tensor& w, Stream stream) {
    const std::scoped_lock lock(mutex_);
    const auto known = std::ranges::find(plans_, problem, &Plan::problem);
    if (known != plans_.end()) {
      std::rotate(plans_.begin(), known, known + 1);
    } else {
      plans_.push_front(engine.plan(problem, w.device, stream).with_filter(w.data, stream));
      if (plans_.size() > most_plans) plans_.pop_back();
    }
    return plans_.front();
  }

  std::mutex mutex_;
  // The most recently used first.
  std::deque<Plan> plans_;
};

}  // namespace

void bind_filter_plans(nb::module_& module) {
  nb::class_<FilterPlans>(module, "FilterPlans")
      .def(nb::init<>())
      .def("run", &FilterPlans::run, "engine"_a, "x"_a, "w"_a, "bias"_a.none(), "y"_a, "options"_a,
           "output_padding"_a.none(), "stream"_a, WithoutGil());
}

}  // namespace faltung::python
