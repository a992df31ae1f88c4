// The public interface, on each device, with results worked out by hand.
#include <cmath>
#include <thread>

#include "faltung/faltung.hpp"
#include "support/devices.hpp"

namespace faltung::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::IsNan;

struct Floats {
  Buffer buffer;
  Tensor tensor;

  std::vector<float> values() const {
    std::vector<float> host(buffer.size() / sizeof(float));
    buffer.download(host.data());
    return host;
  }
  Tensor part(std::int64_t first, const Dims& shape, const Dims& strides) const {
    return {static_cast<float*>(tensor.data) + first, {DType::f32, shape, strides}, tensor.device};
  }
};

class EngineTest : public OnEachDevice {
 protected:
  // Without values, it is all NaN.
  Floats make(const Dims& shape, std::vector<float> values = {}) {
    const TensorDesc desc = TensorDesc::packed(DType::f32, shape);
    values.resize(desc.element_count(), NAN);
    Buffer buffer = engine.allocate(values.size() * sizeof(float), GetParam());
    buffer.upload(values.data());
    return {buffer, {buffer.data(), desc, GetParam()}};
  }
  Floats ramp() { return make({1, 1, 5}, {1, 2, 3, 4, 5}); }
  Floats taps() { return make({1, 1, 2}, {1, 10}); }

  std::vector<float> forward(std::int64_t outputs, Options options) {
    const Floats y = make({1, 1, outputs});
    const Floats x = ramp();
    const Floats w = taps();
    options.math = exact;
    engine.forward(x.tensor, w.tensor, y.tensor, options);
    return y.values();
  }

  static constexpr MathPolicy exact{.allow_transforms = false};
  Engine engine;
};

TEST_P(EngineTest, Forward) {
  EXPECT_THAT(forward(4, {}), ElementsAre(21, 32, 43, 54));
  EXPECT_THAT(forward(4, {.flip = true}), ElementsAre(12, 23, 34, 45));
  EXPECT_THAT(forward(3, {.stride = 2, .padding = same}), ElementsAre(21, 43, 5));
  EXPECT_THAT(forward(5, {.padding = causal, .dilation = 2}), ElementsAre(10, 20, 31, 42, 53));
  EXPECT_THAT(forward(2, {.padding = -1}), ElementsAre(32, 43));
}

TEST_P(EngineTest, EveryCandidateRunsOnAFilterOfItsOwn) {
  const Floats x = ramp();
  const Floats y = make({1, 1, 4});
  // The view runs backwards, so its first element is the buffer's last.
  const TensorDesc reversed{DType::f32, {1, 1, 2}, {0, 0, -1}, 4};
  const Problem problem(Pass::forward, {x.tensor.desc, reversed}, {.math = exact});
  const Tensors tensors{.x = x.tensor.data, .out = y.tensor.data};
  for (const Candidate& candidate : engine.find(problem, GetParam())) {
    if (!candidate.seconds) continue;
    SCOPED_TRACE(to_string(candidate));
    Floats w = make({1, 1, 2}, {10, 1});
    const Plan plan =
        engine.plan(problem, GetParam(), candidate).with_filter(w.part(1, {}, {}).data);
    w.buffer.upload(std::vector(2, NAN).data());
    Buffer(y.buffer).upload(std::vector(4, NAN).data());
    plan.run(tensors);
    EXPECT_THAT(y.values(), ElementsAre(21, 32, 43, 54));
    EXPECT_TRUE(plan.verify().passed);
  }
}

TEST_P(EngineTest, AFilterOfItsOwnIsForThePassesThatReadOne) {
  const Floats x = ramp();
  const Floats w = taps();
  const Floats y = make({1, 1, 4});
  const Plan plan = engine.plan({Pass::forward, {x.tensor.desc, w.tensor.desc}}, GetParam());
  EXPECT_THAT([&] { plan.with_filter(nullptr); }, is_rejected_with("w is null"));
  const Tensors tensors{.x = x.tensor.data, .w = w.tensor.data, .out = y.tensor.data};
  EXPECT_THAT([&] { plan.with_filter(tensors.w).run(tensors); },
              is_rejected_with("w has an address, expected none"));
  const Plan gradient = engine.plan(plan.problem().gradient(Operand::w), GetParam());
  EXPECT_THAT([&] { gradient.with_filter(tensors.w); }, is_rejected_with("backward_filter"));
}

TEST_P(EngineTest, Epilogue) {
  const Floats x = ramp();
  const Floats w = taps();
  const Floats bias = make(1, {-70});
  const Floats y = make({1, 1, 4}, {1, 2, 3, 4});
  engine.forward(x.tensor, w.tensor, bias.tensor, y.tensor,
                 {.alpha = 2, .beta = 4, .activation = Activation::relu, .math = exact});
  EXPECT_THAT(y.values(), ElementsAre(0, 2, 28, 54));
  EXPECT_THAT(forward(4, {.alpha = -1.0 / 21, .activation = Activation::gelu})[0],
              FloatNear(-0.158655F, 1e-6F));
  EXPECT_THAT(forward(4, {.alpha = 1.0 / 21, .activation = Activation::silu})[0],
              FloatNear(0.731059F, 1e-6F));
}

TEST_P(EngineTest, ANanStaysInItsReceptiveFieldAndSurvivesRelu) {
  const Floats x = make({1, 1, 5}, {1, 2, 3, 4});
  const Floats w = taps();
  const Floats y = make({1, 1, 4});
  engine.forward(x.tensor, w.tensor, y.tensor, {.activation = Activation::relu, .math = exact});
  EXPECT_THAT(y.values(), ElementsAre(21, 32, 43, IsNan()));
}

TEST_P(EngineTest, BackwardWritesAnySubset) {
  const Floats x = ramp();
  const Floats w = taps();
  const Floats dy = make({1, 1, 2}, {1, 2});
  for (int subset = 0; subset < 8; ++subset) {
    const std::array results{make({1, 1, 5}), make({1, 1, 2}), make(1)};
    const std::array<std::vector<float>, 3> expected{{{1, 10, 2, 20, 0}, {7, 10}, {3}}};
    const auto wanted = [&](int which) {
      return subset / (1 << which) % 2 == 1 ? std::optional(results[which].tensor) : std::nullopt;
    };
    engine.backward(x.tensor, w.tensor, dy.tensor, {wanted(0), wanted(1), wanted(2)},
                    {.stride = 2, .math = exact});
    for (int which = 0; which < 3; ++which) {
      if (wanted(which)) {
        EXPECT_EQ(results[which].values(), expected[which]);
      } else {
        EXPECT_THAT(results[which].values(), testing::Each(IsNan()));
      }
    }
  }
}

TEST_P(EngineTest, BackwardWritesNothingWhenOneGradientIsBad) {
  const Floats x = ramp();
  const Floats w = taps();
  const Floats dy = make({1, 1, 4}, {1, 1, 1, 1});
  const Floats dx = make({1, 1, 5});
  const Floats db = make(2);
  const auto backward = [&](const Gradients& gradients) {
    return [&, gradients] { engine.backward(x.tensor, w.tensor, dy.tensor, gradients); };
  };
  EXPECT_THAT(backward({.dx = dx.tensor, .db = db.tensor}), is_rejected_with("db has shape 2"));
  EXPECT_THAT(backward({.dx = dx.tensor, .dw = w.tensor}),
              is_rejected_with("dw overlaps the input w"));
  EXPECT_THAT(dx.values(), testing::Each(IsNan()));
}

TEST_P(EngineTest, Transposed) {
  const Floats x = make({1, 1, 2}, {1, 2});
  const Floats w = make({1, 2, 2}, {1, 10, 3, 4});
  const Floats bias = make(2, {100, 0});
  const Floats y = make({1, 2, 5});
  engine.transposed(x.tensor, w.tensor, bias.tensor, y.tensor, {.stride = 2, .math = exact}, 1);
  EXPECT_THAT(y.values(), ElementsAre(101, 110, 102, 120, 100, 3, 4, 6, 8, 0));
  engine.transposed(x.tensor, w.tensor, y.tensor, {.dilation = 2, .math = exact}, 1);
  EXPECT_THAT(y.values(), ElementsAre(1, 2, 10, 20, 0, 3, 6, 4, 8, 0));
}

TEST_P(EngineTest, EmptySumsAreZero) {
  const Floats y = make({1, 2, 2});
  const Floats bias = make(2, {3, 4});
  engine.forward(make({1, 0, 3}).tensor, make({2, 0, 2}).tensor, bias.tensor, y.tensor);
  EXPECT_THAT(y.values(), ElementsAre(3, 3, 4, 4));
  const Floats dw = make({1, 1, 2});
  engine.backward_filter(make({0, 1, 3}).tensor, make({0, 1, 2}).tensor, dw.tensor);
  EXPECT_THAT(dw.values(), ElementsAre(0, 0));
  engine.backward_bias(make({0, 2, 2}).tensor, bias.tensor, {.beta = 2});
  EXPECT_THAT(bias.values(), ElementsAre(6, 8));
  const Floats dx = make({1, 1, 3});
  engine.backward_data(make({1, 0, 2}).tensor, make({0, 1, 2}).tensor, dx.tensor);
  EXPECT_THAT(dx.values(), ElementsAre(0, 0, 0));
}

TEST_P(EngineTest, AnOutputMayInterleaveWithAnInputButNotOverlapIt) {
  const Floats both = make({1, 1, 6}, {1, 0, 2, 0, 3, 0});
  const Floats w = taps();
  const Tensor x = both.part(0, {1, 1, 3}, {0, 0, 2});
  engine.forward(x, w.tensor, both.part(1, {1, 1, 2}, {0, 0, 2}), {.math = exact});
  EXPECT_THAT([&] { engine.forward(x, w.tensor, both.part(3, {1, 1, 2}, {0, 0, 1})); },
              is_rejected_with("output y overlaps the input x"));
  EXPECT_THAT(both.values(), ElementsAre(1, 21, 2, 32, 3, 0));
}

TEST_P(EngineTest, APlanOutlivesItsEngineAndChecksItsAddresses) {
  const Plan plan = Engine().plan(Problem::parse("x=1x1x5 w=1x1x2 allow_transforms=0"), GetParam());
  const Floats x = ramp();
  const Floats w = taps();
  const Floats y = make({1, 1, 4});
  const Tensors tensors{.x = x.tensor.data, .w = w.tensor.data, .out = y.tensor.data};
  plan.run(tensors);
  EXPECT_THAT(y.values(), ElementsAre(21, 32, 43, 54));
  const auto with = [&](const void* Tensors::* slot, const void* address) {
    Tensors changed = tensors;
    changed.*slot = address;
    return [=] { plan.run(changed); };
  };
  EXPECT_THAT(with(&Tensors::w, nullptr), is_rejected_with("w is null"));
  EXPECT_THAT(with(&Tensors::bias, w.tensor.data), is_rejected_with("without a bias"));
  EXPECT_THAT(with(&Tensors::x, x.part(1, {}, {}).data),
              is_rejected_with("aligned to 4 bytes, expected 16"));
}

TEST_P(EngineTest, EveryTimedCandidateCanBePlanned) {
  const Problem problem = Problem::parse("x=2x8x9x9 w=8x8x3x3 layout=nhwc allow_transforms=0");
  const std::vector<Candidate> candidates = engine.find(problem, GetParam());
  ASSERT_TRUE(candidates.at(1).seconds);
  EXPECT_LE(candidates[0].seconds, candidates[1].seconds);
  EXPECT_EQ(engine.plan(problem, GetParam()).candidate().config, candidates[0].config);
  const Plan second = engine.plan(problem, GetParam(), candidates[1]);
  EXPECT_EQ(second.candidate().config, candidates[1].config);
  EXPECT_TRUE(second.verify().passed);
  EXPECT_GT(second.benchmark(), 0);
  EXPECT_THAT([&] { engine.plan(problem, GetParam(), {"magic", "", {}, 0, ""}); },
              is_rejected_with("magic"));
}

TEST_P(EngineTest, ThreadsShareAnEngine) {
  std::array<std::jthread, 4> threads;
  for (int number = 0; auto& thread : threads) {
    thread = std::jthread([this, scale = static_cast<float>(++number)] {
      const Floats x = make({1, 8, 300}, std::vector(2400, scale));
      const Floats w = make({8, 8, 3}, std::vector(192, scale));
      const Floats y = make({1, 8, 297});
      for (int round = 0; round < 50; ++round) {
        engine.forward(x.tensor, w.tensor, y.tensor,
                       {.padding = Padding::uneven(0, -1), .math = exact});
        ASSERT_THAT(y.values(), testing::Each(24 * scale * scale));
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(On, EngineTest, OnEachDevice::all(), OnEachDevice::name_of);

TEST(Engine, RefusesDevicesThatDoNotFit) {
  Engine engine;
  std::array<float, 3> memory{};
  const TensorDesc one = TensorDesc::packed(DType::f32, {1, 1, 1});
  EXPECT_THAT(
      [&] {
        engine.forward({memory.data(), one}, {&memory[1], one, Device::cuda()}, {&memory[2], one});
      },
      is_rejected_with("w is on cuda:0, expected cpu"));
  EXPECT_THAT([&] { engine.allocate(1, Device::cuda(999)); }, is_rejected_with("cuda:999"));
  EXPECT_THAT([] { Device::parse("gpu"); }, is_rejected_with("'gpu'", "cuda:N"));
  EXPECT_EQ(Device::parse("cuda:3"), Device::cuda(3));
}

}  // namespace
}  // namespace faltung::test
