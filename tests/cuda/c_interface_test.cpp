// What the C interface does only on a GPU: it reads the device, and queues on the caller's stream.
#include <array>

#include "cuda/runtime/cuda_backend.hpp"
#include "faltung/faltung.h"
#include "faltung/faltung.hpp"
#include "support/expectations.hpp"
#include "support/workbench.hpp"

namespace faltung::cuda {
namespace {

TEST(GpuCInterface, CallsAndPlansRunOnTheCallersStream) {
  FALTUNG_SKIP_WITHOUT_GPU();
  CudaBackend caller(0, test::storeless().store_cache);
  // x, w, and two outputs.
  std::array<float, 12> values{1, 2, 3, 4, 1, 10};
  Buffer memory = Engine().allocate(sizeof values, Device::cuda());
  std::array<std::array<std::int64_t, 3>, 3> shapes{{{1, 1, 4}, {1, 1, 2}, {1, 1, 3}}};
  const auto tensor = [&](std::size_t index, std::size_t first) {
    return DLTensor{static_cast<float*>(memory.data()) + first,
                    {kDLCUDA, 0},
                    3,
                    {kDLFloat, 32, 1},
                    shapes.at(index).data(),
                    nullptr,
                    0};
  };
  const DLTensor x = tensor(0, 0);
  const DLTensor w = tensor(1, 4);
  const DLTensor y = tensor(2, 6);
  faltung_engine* engine = nullptr;
  ASSERT_EQ(faltung_engine_create(nullptr, &engine), FALTUNG_OK);
  faltung_plan* plan = nullptr;
  const DLTensor planned_y = tensor(2, 9);
  ASSERT_EQ(faltung_plan_create(engine, FALTUNG_FORWARD, &x, &w, &planned_y, nullptr, nullptr,
                                nullptr, &plan),
            FALTUNG_OK)
      << faltung_last_error();
  {
    // A graph holds only what was queued on its stream, and the inputs come after the capture.
    const Replay replay = caller.record([&](Stream stream) {
      EXPECT_EQ(faltung_forward(engine, &x, &w, nullptr, &y, nullptr, stream.handle), FALTUNG_OK)
          << faltung_last_error();
      EXPECT_EQ(faltung_plan_run(plan, x.data, w.data, nullptr, nullptr, planned_y.data, nullptr, 0,
                                 stream.handle),
                FALTUNG_OK)
          << faltung_last_error();
    });
    memory.upload(values.data());
    replay();
  }
  memory.download(values.data());
  EXPECT_THAT(values, testing::Pointwise(testing::FloatNear(1e-3F),
                                         {1, 2, 3, 4, 1, 10, 21, 32, 43, 21, 32, 43}));
  faltung_plan_destroy(plan);
  faltung_engine_destroy(engine);
}

}  // namespace
}  // namespace faltung::cuda
