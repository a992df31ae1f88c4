// Seeded mutations of valid inputs. `make fuzz` takes the same promises much further.
#include "fuzz/parsers.hpp"

#include <gtest/gtest.h>

#include <array>
#include <random>

namespace faltung::test {
namespace {

std::string mutated(std::string text, std::mt19937& random) {
  const std::array<std::string, 10> pieces{
      "0", "-1", "2147483647", "9223372036854775807", "4294967296", "x7", "\n", "\"", " ", "\xff"};
  for (auto changes = 1 + random() % 3; changes > 0 && !text.empty(); --changes) {
    const std::size_t at = random() % text.size();
    const std::size_t digit = std::min(text.find_first_of("0123456789", at), text.size());
    switch (random() % 5) {
      case 0:
        text.erase(at, 1 + random() % 8);
        break;
      case 1:
        text[at] = static_cast<char>(random());
        break;
      case 2:
        text.insert(at, text.substr(random() % text.size(), random() % 12));
        break;
      case 3:
        text.replace(digit, 1, std::to_string(random() % 10));
        break;
      default:
        text.replace(digit, 1, pieces.at(random() % pieces.size()));
    }
  }
  return text;
}

class Parsers : public testing::TestWithParam<std::size_t> {};

TEST_P(Parsers, KeepTheirPromisesOnMutatedInputs) {
  const Parser& parser = parsers().at(GetParam());
  std::mt19937 random(GetParam());
  constexpr int trials = 2000;
  for (const std::string& sample : parser.samples) {
    EXPECT_TRUE(parser.accepts(sample)) << sample;
    int accepted = 0;
    for (int test_tensors = 0; test_tensors < trials; ++test_tensors) {
      const std::string input = mutated(sample, random);
      ASSERT_NO_THROW(accepted += parser.accepts(input) ? 1 : 0) << input;
    }
    EXPECT_GT(accepted, trials / 100) << sample;
    EXPECT_LT(accepted, trials) << sample;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Parsers, testing::Range<std::size_t>(0, parsers().size()),
                         [](const auto& one) { return std::string(parsers().at(one.param).name); });

}  // namespace
}  // namespace faltung::test
