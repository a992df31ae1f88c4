// Runs a test on the CPU, and on the GPU if there is one.
#pragma once

#include "support/expectations.hpp"

namespace faltung::test {

class OnEachDevice : public testing::TestWithParam<Device> {
 public:
  static auto all() { return testing::Values(Device::cpu(), Device::cuda()); }
  static std::string name_of(const testing::TestParamInfo<Device>& one) {
    return one.param == Device::cpu() ? "Cpu" : "Gpu";
  }

 protected:
  void SetUp() override {
    if (GetParam() != Device::cpu()) {
      FALTUNG_SKIP_WITHOUT_GPU();
    }
  }
};

}  // namespace faltung::test
