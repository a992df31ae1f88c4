// Options, output shapes and the one-call convolutions.
#include "bindings.hpp"

namespace faltung::python {
namespace {

Options make_options(const Integers& stride, std::string_view padding_rule, const Integers& before,
                     const Integers& after, const Integers& dilation, std::int64_t groups,
                     bool flip, double alpha, double beta, std::string_view activation,
                     double slope, std::string_view input_activation, double input_slope,
                     bool allow_tf32, bool allow_half_accumulation, bool deterministic,
                     bool allow_transforms) {
  Padding padding = Padding::uneven(dims_from("padding", before), dims_from("padding", after));
  padding.rule =
      enum_named<Padding::Rule>("padding", padding_rule, {"valid", "same", "causal", "full"});
  return {
      dims_from("stride", stride),
      padding,
      dims_from("dilation", dilation),
      groups,
      flip,
      alpha,
      beta,
      enum_named<Activation>("activation", activation, activation_names),
      {allow_tf32, allow_half_accumulation, deterministic, allow_transforms},
      {enum_named<Activation>("input_activation", input_activation, activation_names), input_slope},
      slope};
}

Options with_block(Options options, std::string_view padding_mode, const Integers& upsample,
                   std::string_view join, double gamma, std::string_view norm, double epsilon,
                   double norm_factor) {
  options.prologue.padding_mode =
      enum_named<PaddingMode>("padding_mode", padding_mode, padding_mode_names);
  options.prologue.upsample = dims_from("upsample", upsample);
  options.prologue.join = enum_named<JoinAxis>("join", join, join_axis_names);
  options.gamma = gamma;
  options.norm = {enum_named<NormKind>("norm", norm, norm_names), epsilon, norm_factor};
  return options;
}

Operands image_and_filter(const Array& x, const Array* x2, const TensorDesc& w) {
  Operands operands{x.tensor.desc, w};
  if (x2 != nullptr) operands.x2 = x2->tensor.desc;
  return operands;
}

Integers output_shape(const Problem& problem) { return integers_from(problem.output().shape); }

Integers forward_shape(const Array& x, const Array* x2, const Array& w, const Options& options) {
  return output_shape({Pass::forward, image_and_filter(x, x2, w.tensor.desc), options});
}

Integers transposed_shape(const Array& x, const Array& w, const Options& options,
                          const Integers& output_padding) {
  return output_shape(Problem::transposed({x.tensor.desc, w.tensor.desc}, options,
                                          dims_from("output_padding", output_padding)));
}

// These two find a bad shape before a framework is asked for that much memory.
void check_input_shape(const Array& dy, const Array& w, const Integers& shape,
                       const Options& options) {
  const auto dx = TensorDesc::packed(dy.tensor.desc.dtype, dims_from("input_shape", shape));
  static_cast<void>(Problem(Pass::backward_data, {dx, w.tensor.desc, dy.tensor.desc}, options));
}

void check_filter_shape(const Array& x, const Array* x2, const Array& dy, const Integers& shape,
                        const Options& options) {
  const auto dw = TensorDesc::packed(x.tensor.desc.dtype, dims_from("filter_shape", shape));
  Operands operands = image_and_filter(x, x2, dw);
  operands.y = dy.tensor.desc;
  static_cast<void>(Problem(Pass::backward_filter, operands, options));
}

Call call_named(std::string_view operation, const std::vector<const Array*>& operands,
                const Options& options, const Integers& output_padding) {
  OperandViews views{};
  std::array<std::optional<TensorView>, operand_count> tensors;
  for (std::size_t place = 0; place < operands.size(); ++place) {
    if (operands[place] != nullptr)
      views.at(place) = &tensors.at(place).emplace(operands[place]->tensor);
  }
  if (operation == "transposed")
    return Call::transposed(views, options, dims_from("output_padding", output_padding));
  return {enum_named<Pass>("the pass", operation, {"forward", "backward_data", "backward_filter"}),
          views, options};
}

void run_call(Engine& engine, const Call& call, std::uintptr_t stream) {
  engine.run(call, stream_at(stream));
}

void backward(Engine& engine, const Array& x, const Array& w, const Array& dy, const Array& dx,
              const Array& dw, const Array& db, const Options& options, std::uintptr_t stream) {
  engine.backward(x.tensor, w.tensor, dy.tensor, {dx.tensor, dw.tensor, db.tensor}, options,
                  stream_at(stream));
}

// A download comes after the default stream's work.
void wait_for_default_stream(Engine& engine, const Array& on_device) {
  std::byte ignored{};
  engine.allocate(1, on_device.tensor.device).download(&ignored);
}

}  // namespace

void bind_calls(nb::module_& module, nb::class_<Engine>& engine) {
  const nb::class_<Options> options(module, "Options");
  module.def("make_options", make_options);
  module.def("forward_shape", forward_shape, "x"_a, "x2"_a.none(), "w"_a, "options"_a);
  module.def("with_block", with_block);
  module.def("transposed_shape", transposed_shape);
  module.def("check_input_shape", check_input_shape);
  module.def("check_filter_shape", check_filter_shape, "x"_a, "x2"_a.none(), "dy"_a, "shape"_a,
             "options"_a);
  const nb::class_<Call> call(module, "Call");
  module.def("make_call", call_named);
  engine.def("run", run_call, WithoutGil())
      .def("backward", backward, WithoutGil())
      .def("wait_for_default_stream", wait_for_default_stream, WithoutGil());
}

}  // namespace faltung::python
