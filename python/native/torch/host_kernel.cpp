#include "host_kernel.hpp"

#include "libtorch.hpp"

namespace faltung::python {
namespace {

using libtorch::list_of;

// A call of PyTorch's kernel, and for each of its results the tensor that the engine expects it in.
struct HostCall {
  libtorch::Arguments arguments;
  libtorch::Results outputs;
};

// The positions at the end of x that no output reaches.
Integers output_padding_of(const Problem& problem) {
  const Options& options = problem.options();
  Integers extra;
  for (int axis = 0; axis < options.stride.size(); ++axis) {
    const std::int64_t reached = (problem.y().shape[axis + 2] - 1) * options.stride[axis] +
                                 (problem.w().shape[axis + 2] - 1) * options.dilation[axis] + 1;
    extra.push_back(problem.x().shape[axis + 2] + 2 * options.padding.before[axis] - reached);
  }
  return extra;
}

HostCall call_of(const Problem& problem, const Tensors& tensors, Device device,
                 bool is_transposed) {
  if (problem.pass() == Pass::backward_bias) throw Error("it has no such pass of its own");
  std::array<libtorch::Tensor, 4> operands;
  for (const OperandEntry& entry : problem.operands()) {
    operands.at(static_cast<std::size_t>(entry.operand)) = {
        const_cast<void*>(tensors.address_of(entry)), entry.desc, device};
  }
  auto& [x, w, y, bias] = operands;
  if (is_transposed) std::swap(x, y);
  const Options& options = problem.options();
  HostCall call{
      {{},
       list_of(options.stride),
       list_of(options.padding.before),
       list_of(options.dilation),
       is_transposed,
       list_of(is_transposed ? output_padding_of(problem) : Integers(options.stride.size())),
       options.groups},
      {}};
  if (problem.pass() == (is_transposed ? Pass::backward_data : Pass::forward)) {
    call.arguments.tensors = {std::move(x), std::move(w), std::move(bias)};
    call.outputs[0] = std::move(y);
    return call;
  }
  // PyTorch takes only the shape and the format of the tensor whose gradient it computes.
  call.arguments.tensors = {std::move(y), x.alias(), w.alias()};
  if (bias) call.arguments.bias_sizes = list_of(Dims(problem.y().shape[1]));
  const bool of_filter = problem.pass() == Pass::backward_filter;
  call.arguments.mask = {!of_filter, of_filter, static_cast<bool>(bias)};
  call.outputs = of_filter ? libtorch::Results{libtorch::Tensor(), std::move(w), std::move(bias)}
                           : libtorch::Results{std::move(x)};
  return call;
}

void run(const HostCall& call, bool keeps_results) {
  try {
    const libtorch::Results results = libtorch::own_kernel(call.arguments);
    for (std::size_t at = 0; at < results.size() && keeps_results; ++at) {
      if (call.outputs.at(at)) call.outputs.at(at).assign(results.at(at));
    }
  } catch (const std::exception& error) {
    // A backtrace follows the message.
    const std::string_view message = error.what();
    throw Error(std::string(message.substr(0, message.find('\n'))));
  }
}

}  // namespace

Engine with_host(const Engine& engine, const Exchange& exchange, const std::string& name,
                 bool is_transposed) {
  const auto bind = [=](const Problem& problem, const Tensors& tensors, Device device,
                        bool keeps_results) {
    return [=, call = std::make_shared<HostCall>(call_of(problem, tensors, device, is_transposed))](
               Stream stream) {
      if (stream.handle != exchange.current_stream(device).handle)
        throw Error("it runs only on PyTorch's current stream");
      run(*call, keeps_results);
    };
  };
  return engine.with({.host = std::make_shared<HostKernel>(HostKernel{name, bind})});
}

}  // namespace faltung::python
