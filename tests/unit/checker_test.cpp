// What the check against float64 catches, and what it lets pass.
#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "conformance/harness.hpp"
#include "cpu/algorithms/algorithms.hpp"
#include "cpu/cpu.hpp"
#include "planner/verify/checker.hpp"
#include "problem/element.hpp"
#include "support/expectations.hpp"
#include "support/random_problem.hpp"

namespace faltung::test {
namespace {

using testing::HasSubstr;
using Tamper = std::function<void(float* out)>;

// Runs the simple algorithm, and then does something more to the output.
class Tampered final : public Executable {
 public:
  Tampered(const Problem& problem, Tamper tamper)
      : inner_(cpu::make_simple()->plan(problem, {}, {})), tamper_(std::move(tamper)) {}

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    inner_->run(tensors, workspace, stream);
    tamper_(static_cast<float*>(tensors.out));
  }

 private:
  ExecutablePtr inner_;
  Tamper tamper_;
};

void leave(float* /*out*/) {}

class CheckerTest : public testing::Test {
 protected:
  // Rows of six outputs, two apart.
  const Problem problem = Problem::parse("x=1x3x8 w=2x3x3 y_strides=16x8x1");
  std::unique_ptr<Backend> backend = cpu::make_backend();
  Workbench bench{*backend};
  Planner& planner = bench.planner;
};

TEST_F(CheckerTest, BothChecksCatchEveryKindOfFault) {
  const std::map<std::string, Tamper> faults{
      {"last element", [](float* out) { out[13] += 0.001F; }},
      {"slight bias",
       [](float* out) {
         for (int at = 0; at < 6; ++at) out[at] *= 1.00005F;
       }},
      {"not a number", [](float* out) { out[3] = NAN; }},
      {"write into a gap", [](float* out) { out[6] = 0; }},
      {"write past the end", [](float* out) { out[14] = 0; }}};
  EXPECT_TRUE(planner.verify(problem, Tampered(problem, leave), 0).passed);
  EXPECT_EQ(find_fault(*backend, problem, Tampered(problem, leave), 0), "");
  for (const auto& [name, tamper] : faults) {
    EXPECT_FALSE(planner.verify(problem, Tampered(problem, tamper), 0).passed) << name;
    EXPECT_NE(find_fault(*backend, problem, Tampered(problem, tamper), 0), "") << name;
  }
}

// Adds zero times a value that it has no right to rely on.
class Careless final : public Executable {
 public:
  using Stray = const float* (*)(const Tensors&, const void* workspace);

  Careless(const Problem& problem, Stray stray) : inner_(problem, leave), stray_(stray) {}

  std::size_t workspace_bytes() const override { return sizeof(float); }
  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    const float value = *stray_(tensors, workspace);
    inner_.run(tensors, workspace, stream);
    *static_cast<float*>(tensors.out) += 0 * value;
  }

 private:
  Tampered inner_;
  Stray stray_;
};

TEST_F(CheckerTest, TheCheckCatchesStrayReadsThatAreMultipliedByZero) {
  const auto passes = [&](Careless::Stray stray) {
    return planner.verify(problem, Careless(problem, stray), 0).passed;
  };
  EXPECT_TRUE(
      passes([](const Tensors& t, const void*) { return static_cast<const float*>(t.x) + 23; }));
  EXPECT_FALSE(
      passes([](const Tensors& t, const void*) { return static_cast<const float*>(t.x) + 24; }));
  EXPECT_FALSE(
      passes([](const Tensors& t, const void*) { return static_cast<const float*>(t.w) - 1; }));
  EXPECT_FALSE(
      passes([](const Tensors& t, const void*) { return static_cast<const float*>(t.out); }));
  EXPECT_FALSE(passes(
      [](const Tensors&, const void* scratch) { return static_cast<const float*>(scratch); }));
}

TEST_F(CheckerTest, AReluHasToKeepNan) {
  const Problem rectified = Problem::parse("x=1x3x8 w=2x3x3 activation=relu");
  const auto as_maximum = [](float* out) {
    for (int at = 0; at < 12; ++at) out[at] = std::fmax(out[at], 0.0F);
  };
  EXPECT_THAT(planner.verify(rectified, Tampered(rectified, as_maximum), 0).reason,
              HasSubstr("numbers although a NaN is among their terms"));
  EXPECT_EQ(planner.verify(rectified, Tampered(rectified, leave), 0).reason, "");
}

TEST_F(CheckerTest, MinusInfinityMustNotBeClipped) {
  const Problem layer = Problem::parse("x=1x1x40 w=4x1x3");
  const auto clip = [&](float* out) {
    for (std::int64_t at = 0; at < layer.output().element_count(); ++at)
      out[at] = out[at] < std::numeric_limits<float>::lowest() ? 0 : out[at];
  };
  EXPECT_THAT(planner.verify(layer, Tampered(layer, clip), 0).reason,
              HasSubstr("numbers although an infinity is among their terms"));
}

TEST_F(CheckerTest, AHalfTypeMustNotBeRoundedBeforeAlpha) {
  const std::string text = "x=2x1x40 w=4x1x3 dtype=bf16";
  const Problem layer = Problem::parse(text + " alpha=0.3");
  const auto scale = [&](float* out) {
    for (BFloat16& value : std::span(reinterpret_cast<BFloat16*>(out), layer.y().element_count()))
      value = narrow_to<BFloat16>(0.3 * float(value));
  };
  EXPECT_THAT(planner.verify(layer, Tampered(Problem::parse(text), scale), 0).reason,
              HasSubstr("on integers"));
  EXPECT_EQ(planner.verify(layer, Tampered(layer, leave), 0).reason, "");
}

TEST_F(CheckerTest, ANanMustStayInItsWindow) {
  for (const std::string pass : {"forward", "backward_data", "backward_filter"}) {
    const Problem layer = Problem::parse(pass + " x=2x4x300 w=4x1x3 groups=4 pad=1");
    // As a zero in a tile does, on finite data it adds nothing.
    const auto leak = [&](float* out) {
      for (std::int64_t at = 1; at < layer.output().element_count(); ++at)
        out[at - 1] += 0 * out[at];
    };
    EXPECT_THAT(planner.verify(layer, Tampered(layer, leak), 0).reason, HasSubstr("a NaN reaches"))
        << pass;
    EXPECT_TRUE(bench.bars(layer, std::make_shared<Tampered>(layer, leak))) << pass;
    EXPECT_THAT(find_fault(*backend, layer, Tampered(layer, leak), 0), HasSubstr("specks")) << pass;
  }
}

TEST_F(CheckerTest, SumsOfIntegersMustBeExact) {
  const auto one_step_off = [](float* out) {
    if (std::isfinite(out[1])) out[1] = std::nextafter(out[1], 0.0F);
  };
  EXPECT_THAT(planner.verify(problem, Tampered(problem, one_step_off), 0).reason,
              HasSubstr("on integers"));
  EXPECT_TRUE(bench.bars(problem, std::make_shared<Tampered>(problem, one_step_off)));
  EXPECT_THAT(find_fault(*backend, problem, Tampered(problem, one_step_off), 0),
              HasSubstr("integers"));
}

TEST_F(CheckerTest, ALongChainOfAdditionsIsBarred) {
  // One output of a filter as long as the signal.
  class OneChain final : public Executable {
   public:
    explicit OneChain(int terms) : terms_(terms) {}

    void run(const Tensors& tensors, void* /*workspace*/, Stream /*stream*/) const override {
      const auto* x = static_cast<const float*>(tensors.x);
      *static_cast<float*>(tensors.out) =
          std::inner_product(x, x + terms_, static_cast<const float*>(tensors.w), 0.0F);
    }

   private:
    int terms_;
  };
  const auto fault_at = [&](int terms) {
    const Problem layer = Problem::parse(fmt::format("x=1x1x{0} w=1x1x{0}", terms));
    return planner.verify(layer, OneChain(terms), 0).reason;
  };
  EXPECT_EQ(fault_at(480), "");
  EXPECT_THAT(fault_at(560), HasSubstr("a long sum of equal terms"));
}

TEST_F(CheckerTest, ASampledCheckSeesTheLastElementAndAnyUnwrittenOne) {
  const Problem large = Problem::parse("x=2x4x200x200 w=4x4x3x3 pad=1");
  const auto verify = [&](const Tamper& tamper) {
    return planner.verify(large, Tampered(large, tamper), 0);
  };
  EXPECT_LT(verify(leave).compared_elements, large.y().element_count());
  EXPECT_TRUE(verify(leave).passed);
  EXPECT_FALSE(verify([](float* out) { out[319'999] += 0.01F; }).passed);
  EXPECT_THAT(verify([](float* out) { out[123'456] = NAN; }).reason,
              HasSubstr("1 outputs are NaN"));
  EXPECT_THAT(verify([](float* out) { out[-1] = 0; }).reason, HasSubstr("outside the output"));
}

TEST_F(CheckerTest, AWinnerWithFewOutputsCannotPassByOneLuckyDraw) {
  const Problem few = Problem::parse("backward_filter x=1x3x43x43 w=3x1x2x2 groups=3");
  int runs = 0;
  const auto wrong_on_draw = [&](int draw) {
    runs = 0;
    return std::make_shared<Tampered>(few, [&runs, draw](float* out) {
      if (++runs == draw) out[0] += 1;
    });
  };
  // Twelve values a draw come to 128 in the eleventh. Four probes follow.
  EXPECT_TRUE(bench.bars(few, wrong_on_draw(2)));
  EXPECT_TRUE(bench.bars(few, wrong_on_draw(11)));
  EXPECT_FALSE(bench.bars(few, wrong_on_draw(16)));
}

TEST_F(CheckerTest, AWinnersDrawsAreFewerTheMoreOutputsItHas) {
  constexpr int probes = 3;
  const std::map<std::string, int> draws{
      {"x=1x1x3 w=1x1x3", 16}, {"x=1x1x129 w=1x1x3 beta=1 bias=1", 2}, {"x=1x1x130 w=1x1x3", 1}};
  for (const auto& [text, expected] : draws) {
    const Problem one = Problem::parse(text);
    int runs = 0;
    EXPECT_FALSE(bench.bars(one, std::make_shared<Tampered>(one, [&](float*) { ++runs; }))) << text;
    EXPECT_EQ(runs, expected + probes) << text;
  }
}

TEST_F(CheckerTest, TheCheckAcceptsRightResultsOfEveryKind) {
  std::vector<Problem> problems{Problem::parse("backward_filter x=0x1x1000000000000 w=1x1x3"),
                                Problem::parse("x=2x8x20 w=8x8x3 dtype=f16 alpha=1e6"),
                                Problem::parse("x=2x8x20 w=8x8x3 dtype=f16 alpha=1e-7")};
  for (std::uint64_t seed = 0; seed < 400; ++seed)
    problems.push_back(random_problem(Flavour::anything, seed));
  for (const Problem& one : problems) {
    const ExecutablePtr plan = cpu::make_simple()->plan(one, {}, {});
    EXPECT_EQ(planner.verify(one, *plan, 0).reason, "") << one;
    EXPECT_FALSE(bench.bars(one, plan)) << one;
  }
}

}  // namespace
}  // namespace faltung::test
