// Calls on bare addresses, for a framework that keeps the description of a layer between calls.
#include <nanobind/stl/array.h>

#include <bit>

#include "bindings.hpp"

namespace faltung::python {
namespace {

using ShapeAndStrides = std::pair<Integers, Integers>;

// The two inputs are in the order of the engine's call for the pass.
class Prepared {
 public:
  Prepared(int pass, std::string_view dtype, std::string_view device,
           const std::array<ShapeAndStrides, 3>& tensors,
           const std::optional<ShapeAndStrides>& bias, const Options& options)
      : device_(Device::parse(device)), problem_(problem_of(pass, dtype, tensors, bias, options)) {}

  std::string text() const { return to_string(problem_); }

  void run(Engine& engine, std::uintptr_t first, std::uintptr_t second, std::uintptr_t bias,
           std::uintptr_t out, std::uintptr_t stream_handle) const {
    const auto at = [&](std::uintptr_t address, const TensorDesc& desc) {
      return Tensor(std::bit_cast<void*>(address), desc, device_);
    };
    const Stream stream = stream_at(stream_handle);
    const Options& options = problem_.options();
    const Tensor result = at(out, problem_.output());
    if (problem_.pass() == Pass::backward_filter) {
      engine.backward_filter(at(first, problem_.x()), at(second, problem_.y()), result, options,
                             stream);
      return;
    }
    const bool is_forward = problem_.pass() == Pass::forward;
    const Tensor image = at(first, is_forward ? problem_.x() : problem_.y());
    const Tensor filter = at(second, problem_.w());
    const auto& offsets = problem_.bias();
    if (is_forward && offsets) {
      engine.forward(image, filter, at(bias, *offsets), result, options, stream);
    } else if (is_forward) {
      engine.forward(image, filter, result, options, stream);
    } else if (offsets) {
      engine.transposed(image, filter, at(bias, *offsets), result, options, output_padding(),
                        stream);
    } else {
      engine.backward_data(image, filter, result, options, stream);
    }
  }

 private:
  static Problem problem_of(int pass, std::string_view dtype_name,
                            const std::array<ShapeAndStrides, 3>& tensors,
                            const std::optional<ShapeAndStrides>& bias, const Options& options) {
    const auto dtype =
        enum_named<DType>("the type", dtype_name,
                          {"torch.float64", "torch.float32", "torch.float16", "torch.bfloat16"});
    const auto describe = [&](const ShapeAndStrides& one) {
      return TensorDesc{dtype, dims_from("a tensor", one.first), dims_from("a tensor", one.second)};
    };
    const TensorDesc first = describe(tensors[0]);
    const TensorDesc second = describe(tensors[1]);
    const TensorDesc out = describe(tensors[2]);
    Operands operands{first, second, out};
    if (Pass(pass) == Pass::backward_data) operands = {out, second, first};
    if (Pass(pass) == Pass::backward_filter) operands = {first, out, second};
    if (bias) operands.bias = describe(*bias);
    return {Pass(pass), operands, options};
  }

  // The positions at the end of x that no output reaches.
  Dims output_padding() const {
    const Options& options = problem_.options();
    Dims extra;
    for (int axis = 0; axis < options.stride.size(); ++axis) {
      const std::int64_t padded =
          problem_.x().shape[axis + 2] + options.padding.before[axis] + options.padding.after[axis];
      const std::int64_t span = (problem_.w().shape[axis + 2] - 1) * options.dilation[axis] + 1;
      extra.push_back((padded - span) % options.stride[axis]);
    }
    return extra;
  }

  Device device_;
  Problem problem_;
};

}  // namespace

void bind_prepared(nb::module_& module) {
  nb::class_<Prepared>(module, "Prepared")
      .def(nb::init<int, std::string_view, std::string_view, const std::array<ShapeAndStrides, 3>&,
                    const std::optional<ShapeAndStrides>&, const Options&>(),
           "which"_a, "dtype"_a, "device"_a, "tensors"_a, "bias"_a.none(), "options"_a)
      .def("text", &Prepared::text)
      .def("run", &Prepared::run, WithoutGil());
}

}  // namespace faltung::python
