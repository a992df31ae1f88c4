// Problems with a prologue or a side output.
#include <gmock/gmock.h>

#include <vector>

#include "cpu/cpu.hpp"
#include "faltung/faltung.hpp"
#include "planner/select/layer.hpp"
#include "problem/element.hpp"
#include "support/devices.hpp"
#include "support/expectations.hpp"
#include "support/workbench.hpp"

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

TEST(OperandTable, HoldsEveryPartOfABlock) {
  using enum Operand;
  using enum Role;
  using std::pair;
  EXPECT_THAT(
      roles_of("x=2x2x5 x2=2x3x5 w=4x5x3 dtype=f16 input_scale=sample input_shift=channel "
               "input_shift_dtype=f32 upsample=2 pad=1 pad_mode=reflect scale=1 addend=1 gamma=2 "
               "norm=rms epsilon=0.5 norm_factor=3 norm_scale=1 norm_shift=1 statistics=2"),
      ElementsAre(pair(x, factor), pair(w, factor), pair(y, output), pair(x2, factor),
                  pair(input_scale, prologue_input), pair(input_shift, prologue_input),
                  pair(scale, epilogue_input), pair(addend, epilogue_input),
                  pair(norm_scale, epilogue_input), pair(norm_shift, epilogue_input),
                  pair(mean, side_output), pair(variance, side_output)));
  EXPECT_EQ(Problem::parse("x=1x2x5x4 x2=1x2x1x4 join=time upsample=1x3 w=1x2x1x1").y().shape,
            (Dims{1, 1, 6, 12}));
}

TEST(Block, BadPartsAreNamed) {
  for (const auto& [fields, message] : std::vector<std::pair<std::string, std::string>>{
           {"x2=2x1x6", "x2 has shape 2x1x6, expected 2x1x5"},
           {"x2=2x1x5", "has 4 input channels per group, expected 5"},
           {"pad=5 pad_mode=reflect", "at most 4 on this image"},
           {"pad=6 pad_mode=circular", "at most 5 on this image"},
           {"pad=-1 pad_mode=replicate", "no negative amount"},
           {"upsample=0", "upsample is 0"},
           {"norm_scale=1", "norm_scale without a norm"},
           {"norm=layer epsilon=-1", "no negative epsilon"},
           {"norm=layer dtype=f64", "a norm in f64"},
           {"scale=1 scale_dtype=f16", "scale has type f16, expected f32"},
           {"statistics=4", "a number of groups that divides"},
           {"addend_strides=1x1x1", "expected the field for addend"}}) {
    EXPECT_THAT([&] { Problem::parse("x=2x4x5 w=6x4x1 " + fields); }, is_rejected_with(message));
  }
  for (const char* text :
       {"backward_data x=2x4x5 w=6x4x1 upsample=2", "transposed x=2x4x5 w=4x4x1 x2=2x4x5",
        "backward_filter x=2x4x5 w=6x4x1 scale=1", "backward_filter x=2x4x5 w=6x4x1 norm=l2"}) {
    EXPECT_THAT([&] { Problem::parse(text); }, is_rejected_with("only with forward or"));
  }
}

TEST(Block, TheCheckBarsAPlanOfANeighbouringBlock) {
  const auto backend = cpu::make_backend();
  Workbench bench(*backend, cpu::make_registry());
  const std::string layer = "x=2x8x6x7 w=8x8x3x3 pad=1 layout=nhwc ";
  for (const auto& [wanted, other] : std::vector<std::pair<std::string, std::string>>{
           {"pad_mode=reflect", "pad_mode=replicate"},
           {"norm=layer", "norm=rms"},
           {"addend=1", "addend=1 gamma=1.01"},
           {"input_shift=sample", "input_shift=channel"},
           {"statistics=4", "statistics=channel"}}) {
    const Problem problem = Problem::parse(layer + wanted);
    const auto plan_of = [&](const Problem& one) {
      return bench.planner.choose(one, {.mode = Select::heuristic}).plan;
    };
    EXPECT_FALSE(bench.bars(problem, plan_of(problem))) << wanted;
    EXPECT_TRUE(bench.bars(problem, plan_of(Problem::parse(layer + other)))) << wanted;
  }
}

TEST(Block, ShrinksWithAllItsOperands) {
  const std::string parts = " w=4x5x3x3 upsample=2 pad=1 input_scale=sample addend=1 statistics=2";
  const Problem problem = Problem::parse("x=4x2x64x9 x2=4x3x64x9" + parts);
  const Problem small = reduced(problem, {problem.flops() / 8, 1e9});
  EXPECT_EQ(small, Problem::parse("x=1x2x32x9 x2=1x3x32x9" + parts));
  EXPECT_EQ(layer_text(small), layer_text(problem));
}

TEST(Block, AnActivationsGradientShrinksAndNamesWhatItLacks) {
  const std::string parts =
      " w=4x2x3x3 pad=1 saved=1 saved_mean=sample preactivation=1 sums=sample layout=nhwc";
  const Problem problem = Problem::parse("backward_data x=4x2x64x9" + parts);
  EXPECT_EQ(reduced(problem, {problem.flops() / 8, 1e9}),
            Problem::parse("backward_data x=1x2x32x9" + parts));
  for (const auto& [fields, fault] : std::vector<std::array<std::string, 2>>{
           {"saved=1", "with saved, the output (1x2x4x4) has strides"},
           {"sums=channel layout=nhwc", "got sum without saved"},
           {"saved=1 statistics=channel layout=nhwc", "got saved beside a norm or statistics"},
           {"saved=1 saved_scale=channel saved_scale_strides=2 layout=nhwc",
            "expected packed f32"}}) {
    EXPECT_THAT([text = fields] { Problem::parse("backward_data x=1x2x4x4 w=2x2x3x3 " + text); },
                is_rejected_with(fault));
  }
}

TEST(Block, AWiderOutputMayDirectlyFollowAnInput) {
  struct {
    alignas(16) std::array<std::uint16_t, 8> x{};
    std::array<float, 4> db{1};
  } memory;
  Engine engine({.store = {.folder = ""}});
  const Plan plan = engine.plan(Problem::parse("backward_bias y=1x1x8 dtype=bf16 bias_dtype=f32"));
  plan.run({.dy = memory.x.data(), .out = memory.db.data()});
  EXPECT_EQ(memory.db[0], 0);
  EXPECT_THAT([&] { plan.run({.dy = memory.x.data(), .out = memory.x.data()}); },
              is_rejected_with("overlaps"));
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

TEST(Block, ABiasInF32IsNotRounded) {
  // In bf16 the bias would be -256, and cancel the product.
  const std::vector<BFloat16> x(2, BFloat16(128.0F));
  const std::vector<BFloat16> w(2, BFloat16(1.0F));
  const float bias = -255.75F;
  BFloat16 y{};
  const TensorDesc pair = TensorDesc::packed(DType::bf16, {1, 2, 1});
  Engine({.store = {.folder = ""}})
      .forward({x.data(), pair}, {w.data(), pair}, {&bias, TensorDesc::packed(DType::f32, 1)},
               {&y, TensorDesc::packed(DType::bf16, {1, 1, 1})});
  EXPECT_EQ(float(y), 0.25F);
  EXPECT_EQ(
      Problem::parse("x=1x2x5 w=3x2x3 dtype=f16 bias=1 bias_dtype=f32").gradient(Operand::bias),
      Problem::parse("backward_bias y=1x3x3 dtype=f16 bias_dtype=f32"));
}

TEST(Block, OtherMixesOfTypesAreRefused) {
  EXPECT_THAT([] { Problem::parse("x=1x2x5 w=3x2x3 dtype=f16 bias=1 bias_dtype=bf16"); },
              is_rejected_with("bias has type bf16, expected f16"));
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
