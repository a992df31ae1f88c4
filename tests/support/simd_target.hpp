// A fixture that runs a test on each SIMD target that the machine has and the build includes.
#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "cpu/kernels/gemm.hpp"

namespace faltung::test {

class OnSimdTarget : public testing::TestWithParam<std::int64_t> {
 public:
  static auto all() { return testing::ValuesIn(hwy::SupportedAndGeneratedTargets()); }
  static std::string name_of(const testing::TestParamInfo<std::int64_t>& target) {
    return hwy::TargetName(target.param);
  }

 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_STREQ(cpu::gemm_kernel().target, hwy::TargetName(GetParam()));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

}  // namespace faltung::test
