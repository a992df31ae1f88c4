// Problems with a prologue or a side output.
#include <gmock/gmock.h>

#include <vector>

#include "faltung/faltung.hpp"
#include "support/devices.hpp"
#include "support/expectations.hpp"

namespace faltung::test {
namespace {

using testing::ElementsAre;

std::vector<std::pair<Operand, Role>> roles_of(const char* text) {
  const Problem problem = Problem::parse(text);
  EXPECT_EQ(Problem::parse(to_string(problem)), problem);
  std::vector<std::pair<Operand, Role>> roles;
  for (const OperandEntry& entry : problem.operands())
    roles.emplace_back(entry.operand, entry.role);
  return roles;
}

TEST(OperandTable, GivesEachOperandItsRole) {
  using enum Operand;
  using enum Role;
  using std::pair;
  EXPECT_THAT(
      roles_of("forward x=1x2x5 w=3x2x3 bias=1 input_activation=silu"),
      ElementsAre(pair(x, factor), pair(w, factor), pair(y, output), pair(bias, epilogue_input)));
  EXPECT_THAT(
      roles_of("backward_filter x=1x2x5 w=3x2x3 bias=1 bias_strides=2"),
      ElementsAre(pair(x, factor), pair(w, output), pair(y, factor), pair(bias, side_output)));
  EXPECT_THAT(roles_of("backward_bias y=1x2x5"), ElementsAre(pair(y, factor), pair(bias, output)));
}

TEST(Block, APrologueComesBeforeThePadding) {
  const std::vector<float> x{-1, 2, -3, 4};
  const std::vector<float> w{1, 10};
  std::vector<float> y(4);
  Engine engine({.store = {.folder = ""}});
  engine.plan(Problem::parse("x=1x1x4 w=1x1x2 pad=causal input_activation=relu"))
      .run({.x = x.data(), .w = w.data(), .out = y.data()});
  EXPECT_THAT(y, ElementsAre(0, 20, 2, 40));
}

TEST(Block, ASideOutputNeedsMemoryOfItsOwn) {
  std::vector<float> data(16, 1);
  Engine engine({.store = {.folder = ""}});
  const Plan plan =
      engine.plan(Problem::parse("backward_filter x=1x1x4 w=1x1x2 bias=1 bias_align=4"));
  const auto run_with = [&](void* db) {
    return [&, db] { plan.run({.x = data.data(), .dy = &data[4], .out = &data[8], .db = db}); };
  };
  EXPECT_THAT(run_with(nullptr), is_rejected_with("db is null"));
  EXPECT_THAT(run_with(&data[9]), is_rejected_with("the output dw overlaps the output db"));
  EXPECT_THAT(run_with(&data[5]), is_rejected_with("the output db overlaps the input dy"));
  run_with (&data[12])();
  EXPECT_EQ(data[12], 3);
}

TEST(Block, AnF32BiasGradientKeepsWhatItsTermsTypeWouldRound) {
  constexpr std::uint16_t one_in_bf16 = 0x3f80;
  const std::vector<std::uint16_t> dy(257, one_in_bf16);
  float db = 0;
  Engine({.store = {.folder = ""}})
      .backward_bias({dy.data(), TensorDesc::packed(DType::bf16, {1, 1, 257})},
                     {&db, TensorDesc::packed(DType::f32, 1)});
  EXPECT_EQ(db, 257);
}

TEST(Block, OtherMixesOfTypesAreRefused) {
  EXPECT_THAT([] { Problem::parse("x=1x2x5 w=3x2x3 dtype=f16 bias=1 bias_dtype=f32"); },
              is_rejected_with("bias has type f32, expected f16"));
  EXPECT_THAT([] { Problem::parse("backward_bias y=1x2x5 dtype=f64 bias_dtype=f32"); },
              is_rejected_with("db has type f32, expected f64"));
}

TEST(Call, NamesTheOperandThatIsMissing) {
  const std::vector<float> data(4);
  const TensorView view(data.data(), TensorDesc::packed(DType::f32, {1, 1, 4}));
  const auto without_dw = [&] { return Call(Pass::backward_filter, {&view, nullptr, &view}); };
  EXPECT_THAT(without_dw, is_rejected_with("dw is null, expected a tensor"));
}

class Blocks : public OnEachDevice {};

TEST_P(Blocks, EveryFormOfEveryActivationPassesTheCheck) {
  Engine engine({.selection = {.mode = Select::heuristic}, .store = {.folder = ""}});
  const std::array layers{"forward x=2x8x70x71 w=8x8x3x3 pad=1 bias=1 dtype=bf16 layout=nhwc",
                          "backward_data x=2x4x300 w=4x4x5 stride=2 y_strides=1300x320x2 dtype=f64",
                          "backward_filter x=3x4x9x9 w=4x1x3x3 groups=4 bias=1 beta=1"};
  for (const char* layer : layers) {
    for (const char* activation : std::span(activation_names).subspan(1)) {
      const Problem problem =
          Problem::parse(std::string(layer) + " input_slope=-0.4 input_activation=" + activation);
      for (const char* pin : {"simple", "split_prologue"}) {
        const Plan plan =
            engine.with({.pins = {pin, pin, pin}, .strict = true}).plan(problem, GetParam());
        EXPECT_EQ(plan.verify().reason, "") << problem << " by " << to_string(plan.candidate());
      }
    }
  }
}

TEST_P(Blocks, TheBiasGradientOfAHalfTypeMayBeF32) {
  const Engine engine({.selection = {.mode = Select::heuristic}, .store = {.folder = ""}});
  const std::vector<std::pair<std::string, std::string>> cases{
      {"backward_bias y=2x5x9 dtype=f16 beta=1 bias_strides=2", "simple"},
      {"backward_bias y=2x5x9 dtype=f16 beta=1 bias_strides=2", "channel_sums"},
      {"backward_bias y=9x16x60x64 dtype=bf16 layout=nhwc", "channel_sums"},
      {"backward_filter x=3x4x30x30 w=4x1x3x3 groups=4 bias=1 dtype=bf16", ""}};
  for (const auto& [layer, pin] : cases) {
    const Problem problem = Problem::parse(layer + " bias_dtype=f32");
    EXPECT_EQ(Problem::parse(to_string(problem)), problem);
    EXPECT_NE(Problem::parse(layer), problem);
    const Plan plan =
        engine.with({.pins = {.backward_bias = pin}, .strict = true}).plan(problem, GetParam());
    EXPECT_EQ(plan.verify().reason, "") << problem << " by " << to_string(plan.candidate());
  }
}

INSTANTIATE_TEST_SUITE_P(On, Blocks, OnEachDevice::all(), OnEachDevice::name_of);

}  // namespace
}  // namespace faltung::test
