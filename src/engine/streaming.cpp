// StreamingPlan: the checks around a device's pass.
#include "problem/streaming.hpp"

#include <bit>

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "engine/engine_state.hpp"
#include "problem/checked.hpp"
#include "problem/layout.hpp"
#include "problem/validation.hpp"

namespace faltung {

struct StreamingPlan::State {
  struct Row {
    StreamingOperand operand;
    /// In bytes from its address.
    Reach reach;
  };

  void add(const StreamingOperand& operand) {
    const auto size = Index(size_of(operand.desc.dtype));
    const Reach reach = reach_of(operand.desc);
    rows.push_back({operand, {reach.begin * size, reach.end * size}});
  }

  /// By the first and the last byte alone, since a call may fold a hundred tensors.
  void check_apart(const Row& written, const void* address, Addresses addresses) const {
    const auto start = std::bit_cast<Index>(address);
    for (std::size_t at = 0; at < rows.size(); ++at) {
      const Index distance = std::bit_cast<Index>(addresses[at]) - start;
      const bool is_in_place = may_be_in_place && at == 0 && &written == &rows.back();
      if (&rows[at] == &written || (is_in_place && distance == 0)) continue;
      if (distance + rows[at].reach.begin < written.reach.end &&
          written.reach.begin < distance + rows[at].reach.end) {
        reject("{} overlaps {}, expected separate memory", written.operand.name,
               rows[at].operand.name);
      }
    }
  }

  std::shared_ptr<DeviceState> device;
  StreamingPass pass;
  bool may_be_in_place = false;
  std::vector<Row> rows = {};
};

StreamingPlan Engine::plan(const StreamingOp& op, Device device) {
  const std::vector<StreamingOperand> operands = checked_operands_of(op);
  const auto* const norm_pass = std::get_if<NormPass>(&op);
  const bool is_norm = std::holds_alternative<Normalization>(op) ||
                       std::holds_alternative<ChannelNorm>(op) ||
                       (norm_pass != nullptr && norm_pass->operands[NormPass::y]);
  StreamingPlan::State state{state_->open(device), {}, is_norm};
  state.pass = device == Device::cpu() ? cpu::plan_streaming(op)
                                       : cuda::plan_streaming(*state.device->backend, op);
  for (const StreamingOperand& operand : operands) state.add(operand);
  return StreamingPlan(std::move(state));
}

StreamingPlan::StreamingPlan(State state)
    : state_(share_in_process(std::make_unique<State>(std::move(state)))) {}

std::size_t StreamingPlan::workspace_bytes() const { return state_->pass.workspace_bytes; }

void StreamingPlan::run(Addresses addresses, void* workspace, Stream stream) const {
  const auto& rows = state_->rows;
  if (addresses.size() != rows.size())
    reject("got {} addresses, expected {}", addresses.size(), rows.size());
  DeviceState& device = *DeviceState::for_caller(state_->device);
  const auto check = [&](const State::Row& row, const void* address) {
    check_address(row.operand.name, address, row.operand.desc);
    device.check_reach(row.operand.name, address, stream);
    if (row.operand.is_written) state_->check_apart(row, address, addresses);
  };
  for (std::size_t at = 0; at < rows.size(); ++at) check(rows[at], addresses[at]);
  if (const auto bytes = Index(workspace_bytes()); bytes > 0)
    check({{"the workspace", TensorDesc::packed(DType::f32, bytes / 4), true}, {0, bytes}},
          workspace);
  // A graph still needs the device's kernels.
  if (const std::optional<GraphId> graph = device.backend->capture_on(stream))
    device.workspace.lease_for_graph(*graph, stream, 0, Claim::modest, nullptr);
  state_->pass.run(addresses, workspace, stream);
}

}  // namespace faltung
