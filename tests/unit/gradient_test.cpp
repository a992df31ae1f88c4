#include <cmath>
#include <numeric>
#include <random>

#include "problem/names.hpp"
#include "problem/operands.hpp"
#include "support/expectations.hpp"
#include "support/reference.hpp"

namespace faltung::test {
namespace {

Values& values_of(OperandValues& operands, Operand operand) {
  return *std::array{&operands.x, &operands.w, &operands.y, &operands.bias}[int(operand)];
}

// Every pass is linear in each input, so a gradient is right if it predicts the change that a step
// in one element makes to the dot product of the output with the output's gradient.
void expect_gradient(const Problem& problem, Operand input) {
  SCOPED_TRACE(to_string(problem) + " by " + std::string(to_string(input)));
  std::mt19937 random(problem.hash());
  OperandValues operands;
  for (const auto& [operand, role, desc] : problem.operands()) {
    Values& values = values_of(operands, operand);
    values.resize(desc.element_count());
    for (double& value : values) value = static_cast<double>(random() % 7) - 3;
  }
  const Values upstream = values_of(operands, output_of(problem.pass()));
  const auto loss = [&] {
    const Values output = reference(problem, operands).values;
    return std::inner_product(output.begin(), output.end(), upstream.begin(), 0.0);
  };
  OperandValues backward = operands;
  if (input == Operand::bias) backward.y = upstream;
  const Values gradient = reference(problem.gradient(input), backward).values;
  ASSERT_EQ(gradient.size(), values_of(operands, input).size());
  for (std::size_t at = 0; at < gradient.size(); ++at) {
    const double before = loss();
    values_of(operands, input)[at] += 1;
    ASSERT_EQ(loss() - before, gradient[at]) << at;
  }
}

TEST(Gradient, OfEveryInputOfEveryPass) {
  const std::string layer =
      " x=2x4x5x4 w=6x2x2x3 groups=2 stride=2x1 pad=1:0x1 flip=1 alpha=2 beta=3";
  for (const std::string& text : {"forward" + layer + " bias=1",
                                  "backward_data" + layer + " bias=1", "backward_filter" + layer}) {
    const Problem problem = Problem::parse(text);
    for (const OperandEntry& entry : problem.operands()) {
      if (!entry.is_written()) expect_gradient(problem, entry.operand);
    }
  }
}

TEST(Gradient, OfABroadcastInputIsPackedInItsOrder) {
  const Problem problem = Problem::parse("x=4x3x8 w=2x3x3 x_strides=0x1x5");
  EXPECT_EQ(problem.gradient(Operand::x).x(),
            TensorDesc::packed(DType::f32, {4, 3, 8}, Layout::nhwc));
}

TEST(Gradient, IsRefusedWhereItIsNoConvolution) {
  const auto gradient = [](const char* text, Operand input) {
    return [=] { Problem::parse(text).gradient(input); };
  };
  EXPECT_THAT(gradient("x=1x1x8 w=1x1x3 activation=relu", Operand::x), is_rejected_with("relu"));
  EXPECT_THAT(gradient("x=1x1x8 w=1x1x3", Operand::bias), is_rejected_with("does not read bias"));
  EXPECT_THAT(gradient("backward_bias y=1x2x3", Operand::y), is_rejected_with("broadcast"));
}

}  // namespace
}  // namespace faltung::test
