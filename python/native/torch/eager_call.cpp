#include "eager_call.hpp"

namespace faltung::python {
namespace {

void set_address(Tensors& tensors, const OperandEntry& entry, void* address) {
  constexpr std::array inputs{&Tensors::x, &Tensors::w, &Tensors::dy, &Tensors::bias};
  if (entry.is_written()) {
    (entry.role == Role::output ? tensors.out : tensors.db) = address;
  } else {
    tensors.*inputs.at(static_cast<std::size_t>(entry.operand)) = address;
  }
}

}  // namespace

EagerCall::Mask EagerCall::run(const PyTorch& torch, const Addresses& inputs, Results& results) {
  Mask left;
  for (std::size_t at = 0; at < passes.size() && !declined; ++at) {
    try {
      run_pass(torch, passes[at], inputs, results, left);
    } catch (const Error& error) {
      if (is_strict) throw;
      declined = passes[at].tally;
      declined->refusal = error.what();
    }
  }
  if (!declined) return left;
  ++declined->calls;
  ++declined->delegated;
  results = {};
  return left.set();
}

void EagerCall::run_pass(const PyTorch& torch, const EagerPass& pass, const Addresses& inputs,
                         Results& results, Mask& left) const {
  const Stream stream = torch.exchange().current_stream(device);
  Engine engine = pass.engine;
  const Plan plan = without_gil([&] { return engine.plan_for_call(pass.problem, device, stream); });
  const bool is_ours = !is_host(plan.candidate());
  Tensors tensors;
  for (auto place = pass.places.begin(); const OperandEntry& entry : pass.problem.operands()) {
    const std::size_t at = *place++;
    if (!entry.is_written()) {
      set_address(tensors, entry, inputs.at(at));
    } else if (is_ours) {
      const nb::tuple layout(layouts[at]);
      results.at(at) = torch.new_tensor(device, dtype, layout[0], layout[1]);
      void* const address = address_of(torch.exchange().read(results.at(at)).value_or(DLTensor{}));
      prepare_to_fill({address, entry.desc, device});
      set_address(tensors, entry, address);
    } else {
      left.set(at);
    }
  }
  if (is_ours) {
    const auto launch = [&] { without_gil([&] { plan.run(tensors, stream); }); };
    if (torch.is_profiling()) {
      torch.profile(fmt::format("faltung::{} {}", to_string(pass.problem.pass()),
                                to_string(plan.candidate())),
                    launch);
    } else {
      launch();
    }
  }
  pass.tally->count(plan);
}

}  // namespace faltung::python
