#include "eager_call.hpp"

namespace faltung::python {
namespace {

Problem problem_of(Pass pass, std::string_view dtype_name,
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
  if (pass == Pass::backward_data) operands = {out, second, first};
  if (pass == Pass::backward_filter) operands = {first, out, second};
  if (bias) operands.bias = describe(*bias);
  return {pass, operands, options};
}

Problem with_bias_gradient(const Problem& problem) {
  if (problem.pass() != Pass::backward_filter) return problem;
  const TensorDesc db = TensorDesc::packed(problem.dtype(), problem.y().shape[1]);
  return {problem.pass(), {problem.x(), problem.w(), problem.y(), db}, problem.options()};
}

// The positions at the end of x that no output reaches.
Dims output_padding(const Problem& problem) {
  const Options& options = problem.options();
  Dims extra;
  for (int axis = 0; axis < options.stride.size(); ++axis) {
    const std::int64_t padded =
        problem.x().shape[axis + 2] + options.padding.before[axis] + options.padding.after[axis];
    const std::int64_t span = (problem.w().shape[axis + 2] - 1) * options.dilation[axis] + 1;
    extra.push_back((padded - span) % options.stride[axis]);
  }
  return extra;
}

}  // namespace

EagerCall::EagerCall(const PyTorch& torch, int pass, std::string_view dtype, const nb::str& device,
                     const std::array<ShapeAndStrides, 3>& tensors,
                     const std::optional<ShapeAndStrides>& bias, const Options& options,
                     nb::callable engine_for)
    : torch_(torch),
      device_(Device::parse(device.c_str())),
      problem_(problem_of(Pass(pass), dtype, tensors, bias, options)),
      shape_(nb::cast(tensors[2].first)),
      strides_(nb::cast(tensors[2].second)),
      device_and_text_(nb::make_tuple(device, to_string(problem_))),
      engine_for_(std::move(engine_for)),
      device_and_bias_text_(nb::make_tuple(device, to_string(with_bias_gradient(problem_)))),
      bias_shape_(nb::make_tuple(problem_.y().shape[1])) {}

nb::object EagerCall::run(const Inputs& inputs) const {
  const nb::object runner = engine_for_(device_and_text_);
  auto& engine = nb::cast<Engine&>(runner);
  nb::object out = torch_.new_tensor(inputs.first, device_, shape_, strides_);
  const Exchange& exchange = torch_.exchange();
  const Addresses addresses{exchange.address_of(inputs.first), exchange.address_of(inputs.second),
                            problem_.bias() ? exchange.address_of(inputs.bias) : nullptr,
                            exchange.address_of(out)};
  const Stream stream = exchange.current_stream(device_);
  without_gil([&] { launch(engine, addresses, stream); });
  return out;
}

std::pair<nb::object, nb::object> EagerCall::run_with_bias_gradient(const Inputs& inputs) const {
  const nb::object runner = engine_for_(device_and_bias_text_);
  auto& engine = nb::cast<Engine&>(runner);
  std::pair results(torch_.new_tensor(inputs.first, device_, shape_, strides_),
                    torch_.new_tensor(inputs.first, device_, bias_shape_, bias_strides_));
  const Exchange& exchange = torch_.exchange();
  const auto view = [&](nb::handle tensor, const TensorDesc& desc) {
    return Tensor(exchange.address_of(tensor), desc, device_);
  };
  const Tensor x = view(inputs.first, problem_.x());
  const Tensor dy = view(inputs.second, problem_.y());
  const Tensor dw = view(results.first, problem_.w());
  const Tensor db =
      view(results.second, TensorDesc::packed(problem_.dtype(), problem_.y().shape[1]));
  const Stream stream = exchange.current_stream(device_);
  without_gil([&] {
    prepare_to_fill(dw);
    // Without dx, only the filter's shape counts.
    engine.backward(x, dw, dy, {.dw = dw, .db = db}, problem_.options(), stream);
  });
  return results;
}

void EagerCall::launch(Engine& engine, const Addresses& addresses, Stream stream) const {
  const auto [first, second, bias, out] = addresses;
  const auto at = [&](void* address, const TensorDesc& desc) {
    return Tensor(address, desc, device_);
  };
  const Options& options = problem_.options();
  const Tensor result = at(out, problem_.output());
  prepare_to_fill(result);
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
    engine.transposed(image, filter, at(bias, *offsets), result, options, output_padding(problem_),
                      stream);
  } else {
    engine.backward_data(image, filter, result, options, stream);
  }
}

}  // namespace faltung::python
