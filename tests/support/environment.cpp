// Keeps the tests out of the user's store, and the user's settings out of the tests.
#include <gtest/gtest.h>

#include <cstdlib>

namespace faltung::test {
namespace {

class CleanEnvironment final : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    setenv("FALTUNG_STORE", "none", 1);
    for (const char* name : {"FALTUNG_SELECT", "FALTUNG_WORKSPACE_LIMIT", "FALTUNG_LOG"}) {
      unsetenv(name);
    }
  }
};

const bool registered = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new CleanEnvironment());
  return true;
}();

}  // namespace
}  // namespace faltung::test
