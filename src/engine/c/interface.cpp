// The functions of faltung.h. No exception leaves them.
#include <algorithm>
#include <array>
#include <cstdio>
#include <span>

#include "engine/c/arguments.hpp"
#include "problem/names.hpp"

// NOLINTBEGIN(readability-identifier-naming): the names are the C header's.
struct faltung_engine {
  faltung::Engine engine;
};

struct faltung_plan {
  faltung::Plan plan;
  std::string name;
};
// NOLINTEND(readability-identifier-naming)

namespace faltung::c {
namespace {

// Of fixed size, so that running out of memory can be reported.
thread_local std::array<char, 4096> last_error{};

faltung_status fail(faltung_status status, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

template <class Body>
faltung_status guarded(const Body& body) noexcept {
  try {
    body();
    return FALTUNG_OK;
  } catch (const InvalidArgument& error) {
    return fail(FALTUNG_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return fail(FALTUNG_FAILED, error.what());
  } catch (...) {
    return fail(FALTUNG_FAILED, "a callback threw an exception");
  }
}

// A failure leaves null in the caller's variable.
template <class Handle, class Make>
faltung_status create(Handle** created, const Make& make) {
  return guarded([&] {
    required("created", created) = nullptr;
    *created = new Handle(make());
  });
}

Engine& engine_of(faltung_engine* handle) { return required("engine", handle).engine; }

using DlOperands = std::array<const DLTensor*, operand_count>;

DlOperands operands_in(const DLTensor* const* operands, std::size_t count) {
  const std::span given(&required("operands", operands), count);
  DlOperands all{};
  for (std::size_t place = 0; place < count; ++place) {
    if (given[place] == nullptr) continue;
    if (place >= all.size())
      reject("got an operand at place {}, expected places below {}", place, all.size());
    all[place] = given[place];
  }
  return all;
}

class GivenOperands {
 public:
  GivenOperands(Pass pass, const DlOperands& given) : pass_(pass) {
    for (std::size_t place = 0; place < given.size(); ++place)
      tensors_[place] = optional_tensor_from(name_in(pass, Operand(place)), given[place]);
  }

  OperandViews views() const {
    OperandViews views;
    std::ranges::transform(tensors_, views.begin(),
                           [](auto& one) { return one ? &*one : nullptr; });
    return views;
  }

  const TensorView& image() const {
    return required(name_in(pass_, image_of(pass_)), views()[std::size_t(image_of(pass_))]);
  }

 private:
  Pass pass_;
  std::array<std::optional<TensorView>, operand_count> tensors_;
};

void run_call(faltung_engine* engine, Pass pass, const DlOperands& given,
              const faltung_options* options, void* stream) {
  const GivenOperands operands(pass, given);
  const Options read = options_from(options, operands.image());
  engine_of(engine).run({pass, operands.views(), read}, {stream});
}

faltung_status run_pass(faltung_engine* engine, Pass pass, const DlOperands& given,
                        const faltung_options* options, void* stream) {
  return guarded([&] { run_call(engine, pass, given, options, stream); });
}

faltung_plan plan_of(faltung_engine* engine, Pass pass, const DlOperands& given,
                     const faltung_options* options, void* stream) {
  const Tensor image = tensor_from("x", given[0]);
  Operands operands;
  for (std::size_t place = 0; place < given.size(); ++place) {
    const auto operand = static_cast<Operand>(place);
    if (given[place] == nullptr && operand > Operand::y) continue;
    const Tensor tensor = tensor_from(to_string(operand), given[place]);
    if (tensor.device != image.device) {
      reject("{} is on {}, expected {} like x", to_string(operand), to_string(tensor.device),
             to_string(image.device));
    }
    set_operand(operands, operand, tensor.desc);
  }
  const Problem problem(pass, operands, options_from(options, image));
  const Plan plan = engine_of(engine).plan(problem, image.device, Stream{stream});
  return {plan, to_string(plan.candidate())};
}

void run_plan(const Plan& plan, const Tensors& tensors, void* workspace,
              std::size_t workspace_bytes, void* stream) {
  if (workspace == nullptr) return plan.run(tensors, {stream});
  plan.run_in(workspace, workspace_bytes, tensors, {stream});
}

}  // namespace
}  // namespace faltung::c

using namespace faltung;
using namespace faltung::c;

const char* faltung_last_error() { return last_error.data(); }

faltung_status faltung_engine_create(const faltung_settings* settings, faltung_engine** created) {
  return create(created, [&] { return faltung_engine{Engine(settings_from(settings))}; });
}

faltung_status faltung_engine_with(const faltung_engine* engine, const faltung_selection* selection,
                                   faltung_engine** created) {
  return create(created, [&] {
    return faltung_engine{required("engine", engine).engine.with(selection_from(selection))};
  });
}

void faltung_engine_destroy(faltung_engine* engine) { delete engine; }

faltung_status faltung_engine_statistics(const faltung_engine* engine, faltung_statistics* totals) {
  return guarded([&] { write_statistics(required("engine", engine).engine.statistics(), totals); });
}

faltung_status faltung_engine_wait(faltung_engine* engine) {
  return guarded([&] { engine_of(engine).wait(); });
}

faltung_status faltung_engine_reset(faltung_engine* engine) {
  return guarded([&] { engine_of(engine).reset(); });
}

faltung_status faltung_forward_shape(const DLTensor* x, const DLTensor* w,
                                     const faltung_options* options, int64_t* y_shape) {
  return guarded([&] {
    const Tensor image = tensor_from("x", x);
    const Problem problem(Pass::forward, {image.desc, tensor_from("w", w).desc},
                          options_from(options, image));
    std::ranges::copy(problem.output().shape, &required("y_shape", y_shape));
  });
}

faltung_status faltung_transposed_shape(const DLTensor* x, const DLTensor* w,
                                        const faltung_options* options, int64_t* y_shape) {
  return guarded([&] {
    const Tensor image = tensor_from("x", x);
    const auto [read, output_padding] = transposed_options_from(options, image);
    const Problem problem =
        Problem::transposed({image.desc, tensor_from("w", w).desc}, read, output_padding);
    std::ranges::copy(problem.output().shape, &required("y_shape", y_shape));
  });
}

faltung_status faltung_forward(faltung_engine* engine, const DLTensor* x, const DLTensor* w,
                               const DLTensor* bias, const DLTensor* y,
                               const faltung_options* options, void* stream) {
  return run_pass(engine, Pass::forward, {x, w, y, bias}, options, stream);
}

faltung_status faltung_transposed(faltung_engine* engine, const DLTensor* x, const DLTensor* w,
                                  const DLTensor* bias, const DLTensor* y,
                                  const faltung_options* options, void* stream) {
  return guarded([&] {
    const GivenOperands operands(Pass::forward, {x, w, y, bias});
    const auto [read, extra] = transposed_options_from(options, operands.image());
    engine_of(engine).run(Call::transposed(operands.views(), read, extra), {stream});
  });
}

faltung_status faltung_backward_data(faltung_engine* engine, const DLTensor* dy, const DLTensor* w,
                                     const DLTensor* dx, const faltung_options* options,
                                     void* stream) {
  return run_pass(engine, Pass::backward_data, {dx, w, dy}, options, stream);
}

faltung_status faltung_backward_filter(faltung_engine* engine, const DLTensor* x,
                                       const DLTensor* dy, const DLTensor* dw,
                                       const faltung_options* options, void* stream) {
  return run_pass(engine, Pass::backward_filter, {x, dw, dy}, options, stream);
}

faltung_status faltung_backward_bias(faltung_engine* engine, const DLTensor* dy, const DLTensor* db,
                                     const faltung_options* options, void* stream) {
  return run_pass(engine, Pass::backward_bias, {nullptr, nullptr, dy, db}, options, stream);
}

faltung_status faltung_backward(faltung_engine* engine, const DLTensor* x, const DLTensor* w,
                                const DLTensor* dy, const DLTensor* dx, const DLTensor* dw,
                                const DLTensor* db, const faltung_options* options, void* stream) {
  return guarded([&] {
    const Tensor image = tensor_from("x", x);
    const Gradients gradients{optional_tensor_from("dx", dx), optional_tensor_from("dw", dw),
                              optional_tensor_from("db", db)};
    engine_of(engine).backward(image, tensor_from("w", w), tensor_from("dy", dy), gradients,
                               options_from(options, image), {stream});
  });
}

faltung_status faltung_run_operands(faltung_engine* engine, int64_t pass,
                                    const DLTensor* const* operands, size_t count,
                                    const faltung_options* options, void* stream) {
  return guarded(
      [&] { run_call(engine, pass_from(pass), operands_in(operands, count), options, stream); });
}

faltung_status faltung_plan_create(faltung_engine* engine, int64_t pass, const DLTensor* x,
                                   const DLTensor* w, const DLTensor* y, const DLTensor* bias,
                                   const faltung_options* options, void* stream,
                                   faltung_plan** created) {
  return create(created,
                [&] { return plan_of(engine, pass_from(pass), {x, w, y, bias}, options, stream); });
}

faltung_status faltung_plan_create_operands(faltung_engine* engine, int64_t pass,
                                            const DLTensor* const* operands, size_t count,
                                            const faltung_options* options, void* stream,
                                            faltung_plan** created) {
  return create(created, [&] {
    return plan_of(engine, pass_from(pass), operands_in(operands, count), options, stream);
  });
}

faltung_status faltung_plan_with_filter(const faltung_plan* plan, const void* w, void* stream,
                                        faltung_plan** created) {
  return create(created, [&] {
    const Plan bound = required("plan", plan).plan.with_filter(w, {stream});
    return faltung_plan{bound, to_string(bound.candidate())};
  });
}

void faltung_plan_destroy(faltung_plan* plan) { delete plan; }

faltung_status faltung_plan_describe(const faltung_plan* plan, const char** name,
                                     size_t* workspace_bytes) {
  return guarded([&] {
    const faltung_plan& handle = required("plan", plan);
    if (name != nullptr) *name = handle.name.c_str();
    if (workspace_bytes != nullptr) *workspace_bytes = handle.plan.candidate().workspace_bytes;
  });
}

faltung_status faltung_plan_run(const faltung_plan* plan, const void* x, const void* w,
                                const void* dy, const void* bias, void* out, void* workspace,
                                size_t workspace_bytes, void* stream) {
  return guarded([&] {
    run_plan(required("plan", plan).plan, {x, w, dy, bias, out}, workspace, workspace_bytes,
             stream);
  });
}

faltung_status faltung_plan_run_operands(const faltung_plan* plan, void* const* addresses,
                                         size_t count, void* workspace, size_t workspace_bytes,
                                         void* stream) {
  return guarded([&] {
    const Plan& planned = required("plan", plan).plan;
    const std::span given(&required("addresses", addresses), count);
    Tensors tensors;
    for (const OperandEntry& entry : planned.problem().operands()) {
      if (const auto place = static_cast<std::size_t>(entry.operand); place < count)
        tensors.set_address(entry, given[place]);
    }
    run_plan(planned, tensors, workspace, workspace_bytes, stream);
  });
}
