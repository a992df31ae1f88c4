// The bandwidth of the streaming passes beside that of a plain copy, on tensors that no cache
// holds. See docs/performance.md.
#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "engine/engine_context.hpp"
#include "faltung/faltung.hpp"
#include "planner/verify/pattern.hpp"
#include "problem/streaming.hpp"
#include "runtime/memory.hpp"

namespace faltung::bench {
namespace {

double median_seconds(Backend& backend, const std::function<void()>& run) {
  const int runs = backend.device() == Device::cpu() ? 1 : 10;
  std::vector<double> seconds;
  for (int round = 0; round < 15; ++round) {
    const double start = backend.now();
    for (int done = 0; done < runs; ++done) run();
    backend.synchronize(backend.own_stream());
    seconds.push_back((backend.now() - start) / runs);
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

std::size_t bytes_of(const TensorDesc& desc) { return desc.element_count() * size_of(desc.dtype); }

Memory filled(Backend& backend, const TensorDesc& desc) {
  Memory memory(backend, bytes_of(desc));
  Pattern::random(desc.dtype, Operand::x, desc.element_count(), 0)
      .fill(backend, memory.data(), memory.size());
  return memory;
}

double copy_rate(Backend& backend, const TensorDesc& image) {
  const Memory from = filled(backend, image);
  const Memory to = filled(backend, image);
  constexpr std::size_t piece = 1 << 16;
  const double seconds = median_seconds(backend, [&] {
    if (backend.device() != Device::cpu())
      return backend.queue_copy(to.data(), from.data(), to.size(), backend.own_stream());
#pragma omp parallel for schedule(static)
    for (std::size_t first = 0; first < to.size(); first += piece)
      std::memcpy(to.data() + first, from.data() + first, std::min(piece, to.size() - first));
  });
  return 2 * double(to.size()) / seconds;
}

double rate_of(Engine& engine, Backend& backend, const StreamingOp& op) {
  const StreamingPlan plan = engine.plan(op, backend.device());
  std::vector<Memory> tensors;
  std::vector<const void*> addresses;
  double bytes = 0;
  for (const StreamingOperand& operand : checked_operands_of(op)) {
    addresses.push_back(tensors.emplace_back(filled(backend, operand.desc)).data());
    bytes += double(bytes_of(operand.desc));
  }
  // A group norm reads its image twice.
  if (const auto* norm = std::get_if<Normalization>(&op)) bytes += double(bytes_of(norm->x));
  const Memory workspace(backend, plan.workspace_bytes());
  return bytes / median_seconds(
                     backend, [&] { plan.run(addresses, workspace.data(), backend.own_stream()); });
}

void measure(Backend& backend, DType dtype) {
  const auto image = [&](std::int64_t channels, std::int64_t side) {
    return TensorDesc::packed(dtype, {2, channels, side, side}, Layout::nhwc);
  };
  const TensorDesc x = image(128, 768);
  const TensorDesc narrow = image(96, 900);
  const TensorDesc wide = image(768, 320);
  const auto per_channel = [&](const TensorDesc& of) {
    return TensorDesc::packed(dtype, of.shape[1]);
  };
  const auto gradient = [&](NormPass::Result result, std::initializer_list<NormPass::Slot> slots) {
    NormPass pass{{}, result, Activation::silu};
    pass.operands[NormPass::x] = pass.operands[NormPass::dy] = x;
    for (const NormPass::Slot slot : slots)
      pass.operands.at(slot) = slot == NormPass::y ? x : TensorDesc::packed(DType::f32, x.shape[1]);
    return pass;
  };
  const std::vector<std::pair<std::string, StreamingOp>> ops{
      {"Group norm with SiLU",
       Normalization{x, x, 32, 1e-5, per_channel(x), per_channel(x), Activation::silu}},
      {"Statistics", ImageStatistics{x, 32}},
      {"L2 norm of 96 channels with SiLU",
       ChannelNorm{narrow, narrow, {NormKind::l2}, per_channel(narrow), {}, Activation::silu}},
      {"Layer norm of 768 channels",
       ChannelNorm{wide, wide, {NormKind::layer}, per_channel(wide), per_channel(wide)}},
      {"Scale, bias, addend and ReLU", ImageMap{.x = x,
                                                .y = x,
                                                .prologue = {Activation::relu},
                                                .scale = per_channel(x),
                                                .shift = per_channel(x),
                                                .addends = {{x}}}},
      {"Join of channels", ImageMap{.x = image(64, 768), .y = x, .x2 = image(64, 768)}},
      {"Reflect padding", ImageMap{x, image(128, 770), {.padding_mode = PaddingMode::reflect}, 1}},
      {"Upsampling", ImageMap{image(128, 384), x, {.upsample = 2}}},
      {"Sums of a gradient through SiLU",
       gradient(NormPass::Result::gradient,
                {NormPass::mean, NormPass::scale, NormPass::sum, NormPass::product_sum})},
      {"Gradient of that norm's input",
       gradient(NormPass::Result::input_gradient,
                {NormPass::mean, NormPass::scale, NormPass::x_factor, NormPass::y})},
      {"Gradient of a layer norm of 96",
       LayerNormGradient{narrow, narrow, narrow, 1e-5, per_channel(narrow)}}};
  Engine engine({.store = {.folder = ""}});
  const double copy = copy_rate(backend, x);
  fmt::print("{} in {}: a copy moves {:.1f} GB/s\n", to_string(backend.device()), to_string(dtype),
             copy / 1e9);
  for (const auto& [name, op] : ops) {
    const double rate = rate_of(engine, backend, op);
    fmt::print("  {:<34} {:7.1f} GB/s, {:.2f} of the copy\n", name, rate / 1e9, rate / copy);
  }
}

}  // namespace
}  // namespace faltung::bench

int main() try {
  using namespace faltung;
  bench::measure(*cpu::make_backend(), DType::f32);
  if (cuda::find_devices().devices.empty()) return 0;
  EngineContext engine_context({.store = {.folder = ""}});
  bench::measure(*cuda::open_device(0, engine_context.store_cache).backend, DType::bf16);
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
