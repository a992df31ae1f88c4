#include "faltung/problem.hpp"

#include <cmath>
#include <unordered_set>

#include "problem/layout.hpp"
#include "support/expectations.hpp"
#include "support/random_problem.hpp"

namespace faltung::test {
namespace {

TensorDesc f32(const Dims& shape, Layout layout = Layout::nchw) {
  return TensorDesc::packed(DType::f32, shape, layout);
}

Dims output_of(const char* text) { return Problem::parse(text).output().shape; }

auto parsing(const char* text) {
  return [text] { Problem::parse(text); };
}

TEST(TensorDesc, PacksEveryLayout) {
  const Dims shape{2, 3, 5, 7};
  EXPECT_EQ(f32(shape, Layout::nchw).strides, Dims({105, 35, 7, 1}));
  EXPECT_EQ(f32(shape, Layout::nhwc).strides, Dims({105, 1, 21, 3}));
  EXPECT_EQ(f32(shape, Layout::ohwi).strides, Dims({105, 1, 21, 3}));
  EXPECT_EQ(f32(shape, Layout::hwio).strides, Dims({1, 2, 42, 6}));
  EXPECT_EQ(f32({2, 3, 5}, Layout::hwio).strides, Dims({1, 2, 6}));
}

TEST(Problem, InfersTheOutputShape) {
  EXPECT_EQ(output_of("x=8x3x224x224 w=64x3x7x7 stride=2 pad=3"), Dims({8, 64, 112, 112}));
  EXPECT_EQ(output_of("x=1x4x10 w=4x1x3 dilation=2 groups=4"), Dims({1, 4, 6}));
  EXPECT_EQ(output_of("x=1x1x9x9 w=1x1x3x3 stride=2x1 pad=1:0x-1"), Dims({1, 1, 4, 5}));
  EXPECT_EQ(output_of("x=0x0x5 w=2x0x3"), Dims({0, 2, 3}));
}

TEST(Problem, SamePaddingPutsTheOddZeroAfter) {
  const Problem problem = Problem::parse("x=1x1x8x6x3 w=1x1x3x3x3 stride=2 pad=same");
  EXPECT_EQ(problem.y().shape, Dims({1, 1, 4, 3, 2}));
  EXPECT_EQ(problem.options().padding, Padding::uneven({0, 0, 1}, {1, 1, 1}));
  EXPECT_EQ(Problem::parse("x=1x1x8 w=1x1x1 stride=4 pad=same").options().padding, Padding(0));
}

TEST(Problem, FullPaddingIsOneLessThanTheSpanOnBothSides) {
  EXPECT_EQ(Problem::parse("x=1x1x9x5 w=1x1x4x7 dilation=2x1 pad=full"),
            Problem::parse("x=1x1x9x5 w=1x1x4x7 dilation=2x1 pad=6x6"));
  EXPECT_EQ(Problem::parse("transposed x=1x1x9 w=1x1x4 stride=2 pad=full output_padding=1"),
            Problem::parse("transposed x=1x1x9 w=1x1x4 stride=2 pad=3 output_padding=1"));
}

TEST(Problem, CausalPaddingGoesBefore) {
  const Problem problem = Problem::parse("x=1x1x9 w=1x1x4 dilation=2 pad=causal");
  EXPECT_EQ(problem.options().padding, Padding::uneven(6, 0));
  EXPECT_EQ(problem.y().shape[2], 9);
}

TEST(Problem, InfersYInTheLayoutOfX) {
  const auto y = [](const TensorDesc& x, const TensorDesc& w) {
    return Problem(Pass::forward, {x, w}).y();
  };
  const TensorDesc channels_last = f32({2, 4, 4, 4}, Layout::nhwc);
  EXPECT_EQ(y(f32({2, 3, 6, 6}, Layout::nhwc), f32({4, 3, 3, 3})), channels_last);
  EXPECT_EQ(y(f32({2, 3, 6, 6}), f32({4, 3, 3, 3}, Layout::ohwi)), f32({2, 4, 4, 4}));
  EXPECT_EQ(y(f32({2, 1, 6, 6}), f32({4, 1, 3, 3}, Layout::ohwi)), channels_last);
  EXPECT_EQ(y(f32({2, 1, 6, 6}), f32({4, 1, 3, 3})), f32({2, 4, 4, 4}));
}

TEST(Problem, TransposedShapes) {
  EXPECT_EQ(output_of("transposed x=1x16x7x7 w=16x3x3x3 stride=2 pad=1 output_padding=1"),
            Dims({1, 3, 14, 14}));
  EXPECT_EQ(output_of("transposed x=1x4x5 w=4x3x3 groups=2 dilation=3 output_padding=2"),
            Dims({1, 6, 13}));
  EXPECT_EQ(output_of("transposed x=1x4x5 w=4x3x4 stride=3 pad=same"), Dims({1, 3, 15}));
  EXPECT_THAT(parsing("transposed x=1x4x5 w=4x3x3 stride=2 output_padding=2"),
              is_rejected_with("output_padding is 2", "below the stride"));
  EXPECT_THAT(parsing("transposed x=1x4x5 w=3x4x3"), is_rejected_with("w (3x4x3)", "expected 4"));
}

TEST(Problem, AMismatchNamesTheTensorAndBothValues) {
  EXPECT_THAT(parsing("x=1x6x8 w=4x2x3"), is_rejected_with("w (4x2x3) has 2", "expected 6"));
  EXPECT_THAT(parsing("x=1x6x8 w=4x6x3x3"), is_rejected_with("w has 4 axes", "expected 3"));
  EXPECT_THAT(parsing("x=1x6x8 w=4x2x3 groups=3"), is_rejected_with("w has 4", "groups=3"));
  EXPECT_THAT(parsing("backward_data x=1x6x8 w=4x6x3 y=1x4x8"),
              is_rejected_with("dy has shape 1x4x8", "expected 1x4x6"));
  EXPECT_THAT(parsing("x=1x1x2 w=1x1x3"), is_rejected_with("has 2 positions", "at least the 3"));
  EXPECT_THAT(parsing("x=1x1x8x8 w=1x1x3x3 stride=1x1x1"), is_rejected_with("stride has 3 values"));
  EXPECT_THAT(parsing("x=1x1x8 w=1x1x3 stride=0"), is_rejected_with("stride is 0", "from 1"));
  EXPECT_THAT(parsing("x=1x-1x8 w=1x1x3"), is_rejected_with("x has shape 1x-1x8"));
  EXPECT_THAT(parsing("x=1x1x8 w=1x1x3 alpha=nan"), is_rejected_with("alpha is nan"));
  EXPECT_THAT(parsing("backward_filter x=1x1x8 w=1x1x3 activation=relu"),
              is_rejected_with("backward_filter got activation relu"));
  EXPECT_THAT(
      [] { Problem(Pass::forward, {f32({1, 2, 8}), TensorDesc::packed(DType::f16, {4, 2, 3})}); },
      is_rejected_with("w has type f16", "expected f32"));
  EXPECT_THAT([] { Problem(Pass::forward, {f32({1, 2, 8}), f32({4, 2, 3}), {}, f32(2)}); },
              is_rejected_with("bias has shape 2", "expected 4"));
}

TEST(Problem, RefusesSizesThatWouldWrap) {
  for (const char* text : {"x=4294967296x4294967296x2 w=1x4294967296x1",
                           "x=2x1x8 w=1x1x3 x_strides=-9223372036854775808x1x1",
                           "x=1x1x8 w=1x1x9007199254740992 dilation=2147483647",
                           "x=1x1x1x1x1 w=1x1x1x1x1 pad=2147483647"}) {
    EXPECT_THAT(parsing(text), is_rejected_with("expected")) << text;
  }
}

TEST(Problem, InputsMayBroadcastButOutputsMayNot) {
  EXPECT_EQ(Problem::parse("x=4x2x8 w=2x2x3 x_strides=0x8x1").x().strides[0], 0);
  EXPECT_THAT(parsing("backward_data x=4x2x8 w=2x2x3 x_strides=0x8x1"),
              is_rejected_with("dx", "overlaps itself"));
}

TEST(Problem, StridesThatAddressNothingDoNotCount) {
  const Problem plain = Problem::parse("x=1x2x8 w=2x2x1");
  const Problem odd = Problem::parse("x=1x2x8 w=2x2x1 x_strides=999x8x1 w_strides=2x1x-5 beta=-0");
  EXPECT_EQ(plain, odd);
  EXPECT_EQ(plain.hash(), odd.hash());
  EXPECT_EQ(to_string(plain), to_string(odd));
}

TEST(Problem, EveryFieldIsPartOfItsIdentity) {
  const std::string base = "x=2x4x8x8 w=4x4x3x3 ";
  std::unordered_set<Problem> problems{Problem::parse(base)};
  std::unordered_set<std::size_t> hashes{Problem::parse(base).hash()};
  for (const char* field : {"stride=2",
                            "pad=1:0",
                            "pad=0:1",
                            "dilation=2",
                            "flip=1",
                            "dtype=f16",
                            "layout=nhwc",
                            "filter=hwio",
                            "bias=1",
                            "alpha=2",
                            "beta=1",
                            "activation=silu",
                            "activation=leaky_relu",
                            "activation=leaky_relu slope=0.2",
                            "input_activation=leaky_relu",
                            "input_activation=leaky_relu input_slope=0.2",
                            "allow_tf32=1",
                            "allow_half_accumulation=1",
                            "deterministic=1",
                            "allow_transforms=0",
                            "x_align=4",
                            "y_strides=999x36x6x1"}) {
    EXPECT_TRUE(problems.insert(Problem::parse(base + field)).second) << field;
    EXPECT_TRUE(hashes.insert(Problem::parse(base + field).hash()).second) << field;
  }
}

TEST(TextForm, PrintsOnlyWhatDiffersFromTheDefaults) {
  for (const char* text : {"forward x=64x64x56x56 w=64x64x3x3 pad=1 dtype=bf16 layout=nhwc",
                           "backward_filter x=8x4096x2048 w=4096x1x4 pad=3:0 groups=4096",
                           "backward_data x=2x4x9x9 w=4x4x3x3 stride=2x1 filter=hwio alpha=0.1",
                           "backward_bias y=2x4x9 beta=1"}) {
    EXPECT_EQ(to_string(Problem::parse(text)), text);
  }
}

TEST(TextForm, RoundTripsEveryProblem) {
  for (std::uint64_t seed = 0; seed < 5000; ++seed) {
    const Problem problem = random_problem(Flavour::anything, seed);
    const Problem again = Problem::parse(to_string(problem));
    ASSERT_EQ(again, problem);
    ASSERT_EQ(again.hash(), problem.hash()) << problem;
  }
}

TEST(TextForm, SaysWhatIsWrong) {
  EXPECT_THAT(parsing("forwards x=1x1x8 w=1x1x3"), is_rejected_with("'forwards'", "backward_data"));
  EXPECT_THAT(parsing("x=1x1x8 w=1x1x3 strides=2"), is_rejected_with("'strides'", "stride,"));
  EXPECT_THAT(parsing("x=1x1x8 w=1x1x3 pad=1 pad=2"), is_rejected_with("'pad' is given twice"));
  EXPECT_THAT(parsing("x=1x1x8"), is_rejected_with("w is missing"));
  EXPECT_THAT(parsing("x=1,1,8 w=1x1x3"), is_rejected_with("x is '1,1,8'"));
  EXPECT_THAT(parsing("x=1x1x8 w=1x1x3 pad=wide"), is_rejected_with("'wide'", "causal"));
  EXPECT_THAT(parsing("x=1x1x8 w=1x1x3 dtype=int8"), is_rejected_with("'int8'", "bf16"));
}

}  // namespace
}  // namespace faltung::test
