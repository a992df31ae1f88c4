#include "runtime/host_memory.hpp"

#include <malloc.h>
#include <sys/resource.h>

#include <fstream>

#include "faltung/faltung.hpp"
#include "runtime/backend.hpp"
#include "runtime/threads.hpp"
#include "support/expectations.hpp"
#include "support/scratch_folder.hpp"

namespace faltung::test {
namespace {

class HostMemory : public testing::Test {
 protected:
  void SetUp() override { put("proc/meminfo", "MemTotal: 900 kB\nMemAvailable: 500 kB\n"); }

  void put(const std::string& name, const std::string& contents) const {
    const std::filesystem::path path = root / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << contents;
  }

  ScratchFolder root;
};

TEST_F(HostMemory, WithoutALimitIsWhatTheKernelCanSpare) {
  put("proc/self/cgroup", "0::/job\n");
  put("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(available_memory(root.path()), 512'000U);
}

TEST_F(HostMemory, AGroupAboveOursLimitsItAndGivesUpItsCache) {
  put("proc/self/cgroup", "0::/job/step\n");
  put("sys/fs/cgroup/job/step/memory.max", "400000\n");
  put("sys/fs/cgroup/job/memory.max", "9000\n");
  put("sys/fs/cgroup/job/memory.current", "5000\n");
  put("sys/fs/cgroup/job/memory.stat", "anon 3800\ninactive_file 1000\nactive_file 200\n");
  EXPECT_EQ(available_memory(root.path()), 5200U);
}

TEST_F(HostMemory, AFullGroupOfTheFirstVersionLeavesNone) {
  put("proc/self/cgroup", "5:cpu:/\n4:memory:/box\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "9500\n");
  EXPECT_EQ(available_memory(root.path()), 0U);
}

TEST_F(HostMemory, MoreThanThereIsIsRefusedBeforeItIsTouched) {
  EXPECT_THAT([] { Engine().allocate(std::size_t{1} << 46U, Device::cpu()); },
              testing::ThrowsMessage<OutOfMemory>(testing::HasSubstr("70368744177664 bytes")));
}

TEST(HeapUse, StaysFlatOverManyCallsOnManyShapes) {
  const auto heap_bytes = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  if (heap_bytes() == 0) GTEST_SKIP() << "the C library is not the allocator";
  Engine engine({.selection = {.mode = Select::heuristic}});
  const std::vector<float> ones(3, 1);
  std::vector<float> out(1);
  std::size_t halfway = 0;
  constexpr int shapes = 10'000;
  for (int shape = 0; shape < shapes; ++shape) {
    // The first half fills the caches.
    if (shape == shapes / 2) halfway = heap_bytes();
    const TensorDesc x = TensorDesc::packed(DType::f32, {1, 1, 2 + shape % 2});
    const TensorDesc one = TensorDesc::packed(DType::f32, {1, 1, 1});
    for (int call = 0; call < 10; ++call)
      engine.forward({ones.data(), x}, {ones.data(), one}, {out.data(), one},
                     {.stride = 3 + shape / 2});
  }
  EXPECT_EQ(out[0], 1);
  EXPECT_EQ(engine.statistics().selections, shapes);
  EXPECT_LT(heap_bytes(), halfway + 100'000);
}

TEST(HeapUse, StaysFlatOverAStreamOfSizesWhileItIsTuned) {
  const auto heap_bytes = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  if (heap_bytes() == 0) GTEST_SKIP() << "the C library is not the allocator";
  const TeamSizeScope one_thread(1);
  Engine engine;
  constexpr int most_side = 47;
  const std::vector<float> ones(std::size_t{most_side} * most_side * most_side, 1);
  std::vector<float> out(ones.size());
  const TensorDesc one = TensorDesc::packed(DType::f32, {1, 1, 1, 1});
  std::size_t halfway = 0;
  for (int size = 0; size < 100'000; ++size) {
    if (size == 50'000) halfway = heap_bytes();
    const TensorDesc image =
        TensorDesc::packed(DType::f32, {1 + size / most_side % most_side, 1, 1 + size % most_side,
                                        1 + size / most_side / most_side});
    engine.forward({ones.data(), image}, {ones.data(), one}, {out.data(), image});
  }
  EXPECT_EQ(out[0], 1);
  EXPECT_GE(engine.statistics().selections, 100'000U);
  // That would be 20 bytes for each size.
  EXPECT_LT(heap_bytes(), halfway + 1'000'000);
}

TEST(HeapUse, TheCheckOfALongSignalTakesNoneOfItsOwn) {
  const auto peak_kilobytes = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
  };
  Engine engine({.selection = {.mode = Select::heuristic}});
  const auto before = peak_kilobytes();
  const Problem broadcast = Problem::parse("backward_bias y=1x1x20000000 y_strides=0x0x0");
  EXPECT_TRUE(engine.plan(broadcast, Device::cpu()).verify().passed);
  EXPECT_LT(peak_kilobytes() - before, 100'000);
}

}  // namespace
}  // namespace faltung::test
