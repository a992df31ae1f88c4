// Runs a streaming operation on either device, in guarded memory.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <random>

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "faltung/faltung.hpp"
#include "support/devices.hpp"
#include "support/test_data.hpp"
#include "support/workbench.hpp"

namespace faltung::test {

inline constexpr std::array streamed_types{DType::f32, DType::bf16, DType::f16};

inline double rounding_of(DType dtype) {
  return dtype == DType::f32 ? 2e-6 : (dtype == DType::f16 ? 0x1p-11 : 0x1p-8) * 1.01;
}

class StreamingFixture : public OnEachDevice {
 protected:
  Backend& backend() {
    if (!backend_) {
      backend_ = GetParam() == Device::cpu() ? cpu::make_backend()
                                             : cuda::open_device(0, compiled_kernels()).backend;
    }
    return *backend_;
  }

  /// Adds the next operand, with these values or as an output.
  const GuardedTensor& place(const TensorDesc& desc, const Values& values = {}) {
    const GuardedTensor& tensor =
        tensors.emplace_back(backend(), desc, values, GuardedTensor::Edge::end);
    addresses.push_back(tensor.data());
    return tensor;
  }

  /// Gives the values as they are stored.
  Values place_random(const TensorDesc& desc, double mean = 0, double deviation = 1) {
    Values values(desc.element_count());
    for (double& value : values) value = std::normal_distribution(mean, deviation)(random);
    return place(desc, values).values();
  }

  void run(const StreamingOp& op) {
    const StreamingPlan plan = engine.plan(op, GetParam());
    const auto words = std::int64_t(plan.workspace_bytes() / 8);
    const GuardedTensor workspace(backend(), TensorDesc::packed(DType::f64, words), {},
                                  GuardedTensor::Edge::end);
    plan.run(std::exchange(addresses, {}), workspace.data(), backend().own_stream());
    backend().synchronize(backend().own_stream());
    EXPECT_TRUE(workspace.untouched_outside());
    for (const GuardedTensor& tensor : tensors) EXPECT_TRUE(tensor.untouched_outside());
  }

 private:
  // Before the tensors, whose memory it frees.
  std::unique_ptr<Backend> backend_;

 protected:
  Engine engine{{.store = {.folder = environment("FALTUNG_TEST_KERNELS").value_or("")}}};
  std::mt19937_64 random{1};
  std::deque<GuardedTensor> tensors;
  std::vector<const void*> addresses;
};

inline TensorDesc image_of_shape(DType dtype, const Dims& shape) {
  return TensorDesc::packed(dtype, shape, Layout::nhwc);
}

}  // namespace faltung::test
