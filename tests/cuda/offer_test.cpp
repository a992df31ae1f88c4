// What our GPU algorithms offer and refuse. None of it needs a GPU.
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <map>

#include <random>

#include "cuda/collecting_gpu.hpp"
#include "cuda/runtime/description.hpp"
#include "cuda/tiling/correlation.hpp"
#include "engine/algorithm_names.hpp"
#include "planner/select/candidate_source.hpp"
#include "planner/select/shipped_rankings.hpp"
#include "support/named_algorithm.hpp"
#include "support/random_problem.hpp"

namespace faltung::cuda {
namespace {

using test::named;
using testing::HasSubstr;

struct TiledLayer {
  const char* algorithm;
  const char* fields;
};

constexpr std::array<TiledLayer, 10> tiled_layers{{
    {"depthwise", "w=64x1x3x3 groups=64 pad=1 stride=2"},
    {"depthwise", "w=128x1x5x5 groups=64 pad=2"},
    {"toeplitz", "w=64x1x13x13 groups=64 pad=6"},
    {"grouped", "w=64x4x3x3 groups=16 pad=1"},
    {"grouped", "w=64x32x3x3 groups=2 pad=1 stride=2"},
    {"dense", "w=64x32x3x3 groups=2 pad=1"},
    {"thin", "w=3x64x3x3 pad=1"},
    {"pointwise", "w=128x64x1x1"},
    {"implicit_gemm", "w=128x64x3x3 pad=1 stride=2"},
    {"fft", "w=64x1x13x13 groups=64 pad=6"},
}};

template <class Check>
void for_each_tiled_layer(const Check& check) {
  for (const auto& [algorithm, fields] : tiled_layers) {
    for (const std::string pass : {"forward", "backward_data", "backward_filter"}) {
      for (const char* kind : {" dtype=bf16", " dtype=f16 layout=nhwc", " allow_tf32=1"}) {
        const std::string text = fmt::format("{} {}{}", pass, fields, kind);
        SCOPED_TRACE(text);
        check(algorithm, [&](const std::string& x) {
          return Problem::parse(fmt::format("{} x={}", text, x));
        });
      }
    }
  }
}

TEST(CudaOffers, AFewConfigsFitASmallSharedMemory) {
  CollectingGpu gpu(89);
  const Registry registry = gpu.algorithms();
  for_each_tiled_layer([&](const char* name, const auto& at) {
    if (name == std::string_view("dense") || name == std::string_view("pointwise")) return;
    const Problem problem = at("32x64x56x56");
    const Offer offer = named(registry, name).offer(problem);
    EXPECT_THAT(offer.configs.size(), testing::AllOf(testing::Ge(1), testing::Le(7)));
    for (const Config& config : offer.configs) named(registry, name).plan(problem, config, {});
  });
  EXPECT_THAT(gpu.most_shared_bytes, testing::AllOf(testing::Gt(0), testing::Le(99 * 1024)));
}

TEST(CudaOffers, DenseLayersHaveAConfigWithoutWorkspace) {
  CollectingGpu gpu;
  const Registry registry = gpu.algorithms();
  const Algorithm& gemm = named(registry, "implicit_gemm");
  for (const std::string pass : {"forward", "backward_data", "backward_filter"}) {
    const Problem problem = Problem::parse(pass + " x=1x512x7x7 w=512x512x3x3 pad=1 dtype=bf16");
    EXPECT_TRUE(std::ranges::any_of(gemm.offer(problem).configs, [&](const Config& config) {
      return gemm.plan(problem, config, {})->workspace_bytes() == 0;
    })) << pass;
  }
}

TEST(CudaOffers, EstimatesFollowTheDevice) {
  const auto seconds_on = [](int architecture, const char* name, const char* text) {
    CollectingGpu gpu(architecture);
    return named(gpu.algorithms(), name).offer(Problem::parse(text)).configs.at(0).likely_seconds;
  };
  // An RTX 4090 has a fifth of an H200's bandwidth, a little more f32 and hardly any f64.
  const char* streaming = "x=8x4096x2048 w=4096x1x4 groups=4096";
  EXPECT_GT(seconds_on(89, "depthwise", streaming), 2 * seconds_on(90, "depthwise", streaming));
  const char* dense = "x=32x256x28x28 w=256x256x3x3";
  EXPECT_LT(seconds_on(89, "implicit_gemm", dense), 1.5 * seconds_on(90, "implicit_gemm", dense));
  const char* wide = "x=32x256x28x28 w=256x256x3x3 dtype=f64";
  EXPECT_GT(seconds_on(89, "implicit_gemm", wide), 10 * seconds_on(90, "implicit_gemm", wide));
}

TEST(CudaOffers, EachKernelFamilyHasAVersionOfItsOwn) {
  CollectingGpu gpu;
  std::map<std::string, std::set<std::string>> names_by_version;
  for (const auto& algorithm : gpu.algorithms())
    names_by_version[algorithm->version()].emplace(algorithm->name());
  for (const auto& [version, names] : names_by_version)
    EXPECT_TRUE(names.size() == 1 || names.contains("repack")) << *names.begin();
}

TEST(CudaOffers, EveryAlgorithmCanBePinned) {
  CollectingGpu gpu;
  for (const auto& algorithm : gpu.algorithms())
    EXPECT_THAT(algorithm_names, testing::Contains(algorithm->name()));
}

TEST(CudaOffers, CompilationsLeaveNothingForPlanningToCompile) {
  for_each_tiled_layer([&](const char* name, const auto& at) {
    CollectingGpu gpu;
    const Registry registry = gpu.algorithms();
    const Algorithm& algorithm = named(registry, name);
    const Problem problem = at("32x64x56x56");
    const Config config = algorithm.offer(problem).configs.at(0);
    ASSERT_EQ(config.has_kernels, algorithm.name() != "fft");
    if (!config.has_kernels) return;
    const std::vector<Compilation> compilations = algorithm.compilations(problem, config);
    EXPECT_THAT(gpu.sources, testing::IsEmpty());
    for (const Compilation& compilation : compilations) compilation.run();
    const std::set<std::string> ahead = std::exchange(gpu.sources, {});
    algorithm.plan(problem, config, {});
    EXPECT_EQ(gpu.sources, ahead);
  });
}

TEST(CudaOffers, AConfigServesAnotherImageSizeWithTheSameKernels) {
  for_each_tiled_layer([&](const char* name, const auto& at) {
    CollectingGpu gpu;
    const Registry registry = gpu.algorithms();
    const Algorithm& algorithm = named(registry, name);
    // A tile of `dense` that spans its image is a kernel of its own.
    const bool is_dense = algorithm.name() == "dense";
    const Problem tuned = at(is_dense ? "8x64x320x320" : "32x64x64x64");
    const Problem other = at(is_dense ? "5x64x293x416" : "19x64x53x96");
    const Config first = algorithm.offer(tuned).configs.at(0);
    // A gradient has other kernels on the axes that its tile does not divide.
    const bool is_gradient = tuned.pass() == Pass::backward_filter;
    algorithm.plan(is_gradient ? at(is_dense ? "3x64x317x416" : "7x64x61x96") : tuned, first, {});
    const std::set<std::string> sources = gpu.sources;
    const std::optional<Config> again = algorithm.find_config(other, first.name);
    if (!again) FAIL() << first.name;
    algorithm.plan(other, *again, {});
    // Only the adding of partials may be new, and the plain sum that the FFT falls back on.
    for (const std::string& source : gpu.sources) {
      const auto names = [&](const char* part) { return source.find(part) != std::string::npos; };
      if (names("_partials") || names("add_splits") ||
          (algorithm.name() == "fft" && names("depthwise")))
        continue;
      EXPECT_TRUE(sources.contains(source)) << source;
    }
  });
}

TEST(CudaOffers, APinWithAnyNumbersIsUnknownOrPlans) {
  CollectingGpu gpu;
  const Registry registry = gpu.algorithms();
  std::mt19937 random(1);
  const std::array numbers{"0", "1", "2", "3", "16", "01", "-4", "8191", "131072", "99999999999"};
  int found = 0;
  int unknown = 0;
  for_each_tiled_layer([&](const char* name, const auto& at) {
    const Algorithm& algorithm = named(registry, name);
    const Problem problem = at("4x64x28x28");
    const std::string real = algorithm.offer(problem).configs.at(0).name;
    EXPECT_FALSE(algorithm.find_config(problem, real + "x"));
    EXPECT_FALSE(algorithm.find_config(problem, ""));
    for (int attempt = 0; attempt < 100; ++attempt) {
      const std::size_t at_digit = real.find_first_of("0123456789", random() % real.size());
      if (at_digit == std::string::npos) continue;
      const std::string pin = std::string(real).replace(at_digit, 1, numbers.at(random() % 10));
      const std::optional<Config> config = algorithm.find_config(problem, pin);
      ++(config ? found : unknown);
      EXPECT_TRUE(!config || algorithm.plan(problem, *config, {}) != nullptr) << pin;
    }
  });
  EXPECT_GT(found, 100);
  EXPECT_GT(unknown, 100);
  EXPECT_LE(gpu.most_shared_bytes, gpu.limits().shared_bytes_per_block);
}

TEST(CudaOffers, EveryOfferedNameLeadsBackToItsConfig) {
  CollectingGpu gpu;
  const Registry registry = gpu.algorithms();
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    using test::Flavour;
    const std::array flavours{Flavour::anything, Flavour::banded, Flavour::bundled,
                              Flavour::wide,     Flavour::thin,   Flavour::pointwise};
    const Problem problem = test::random_problem(flavours.at(seed % flavours.size()), seed);
    for (const auto& algorithm : registry) {
      for (const Config& config : algorithm->offer(problem).configs) {
        EXPECT_EQ(algorithm->find_config(problem, config.name).value_or(Config{}).parameters,
                  config.parameters)
            << problem << " " << config.name;
      }
    }
  }
}

TEST(CudaOffers, EachRefusalGivesItsReason) {
  CollectingGpu gpu;
  gpu.fft_absence = "libcufft is missing";
  const Registry registry = gpu.algorithms();
  const auto refusal = [](const Registry& all, const char* name, const std::string& fields) {
    return named(all, name).offer(Problem::parse("x=2x8x32x32 " + fields)).refusal;
  };
  const std::string large = "w=8x1x7x7 groups=8";
  EXPECT_THAT(refusal(registry, "toeplitz", large), HasSubstr("allow_tf32"));
  EXPECT_THAT(refusal(registry, "toeplitz", large + " dtype=f16 allow_transforms=0"),
              HasSubstr("allow_transforms"));
  EXPECT_THAT(refusal(registry, "fft", large + " allow_transforms=0"),
              HasSubstr("allow_transforms"));
  EXPECT_EQ(refusal(registry, "fft", large), "libcufft is missing");
  CollectingGpu ampere(80);
  EXPECT_THAT(refusal(ampere.algorithms(), "dense", "w=64x8x3x3 dtype=f16"), HasSubstr("sm_90"));
  EXPECT_THAT(refusal(registry, "dense", "w=64x8x3x3 dtype=f16"), HasSubstr("16 channels"));
  CollectingGpu turing(75);
  EXPECT_THAT(refusal(turing.algorithms(), "grouped", "w=8x4x3x3 groups=2 dtype=f16"),
              HasSubstr("sm_80"));
  EXPECT_EQ(refusal(turing.algorithms(), "depthwise", large), "");
}

TEST(CudaOffers, TmaGetsOnlyLongRowsThatGoForwards) {
  using Axes = std::array<std::uint64_t, 4>;
  const auto mapped = [](const std::string& fields) {
    CollectingGpu gpu;
    const Registry registry = gpu.algorithms();
    const Algorithm& pointwise = named(registry, "pointwise");
    const Problem problem = Problem::parse(fields + " dtype=bf16 layout=nhwc");
    pointwise.plan(problem,
                   pointwise.find_config(problem, "columns=64,buffers=3").value_or(Config{}), {});
    std::vector<Axes> extents(gpu.tiles.size());
    std::ranges::transform(gpu.tiles, extents.begin(), &TileSpec::extents);
    return extents;
  };
  using testing::ElementsAre;
  const Axes filter{136, 72, 1, 1};
  EXPECT_THAT(mapped("x=3x136x7x8 w=72x136x1x1"), ElementsAre(Axes{136, 168, 1, 1}, filter));
  EXPECT_THAT(mapped("x=5x136x12x14 w=72x136x1x1 stride=2"),
              ElementsAre(Axes{136, 7, 30, 1}, filter));
  EXPECT_THAT(mapped("x=3x136x7x8 w=72x136x1x1 x_strides=-7616x1x1088x136"), ElementsAre(filter));
  EXPECT_THAT(mapped("x=7x136x9x11 w=72x136x1x1 stride=2"),
              ElementsAre(Axes{136, 6, 5, 7}, filter));
  EXPECT_THAT(mapped("x=1x136x7x8 w=72x136x1x1"), ElementsAre(filter));
  EXPECT_THAT(mapped("x=3x24x7x8 w=72x24x1x1"), testing::IsEmpty());
  EXPECT_THAT(mapped("x=3x132x7x8 w=72x132x1x1"), testing::IsEmpty());
}

TEST(CudaOffers, DenseTakesTheLargestFiltersOfRealModels) {
  CollectingGpu gpu;
  const Registry registry = gpu.algorithms();
  const Problem problem = Problem::parse("x=8x2048x33x33 w=512x2048x3x3 pad=1 dtype=bf16");
  EXPECT_EQ(named(registry, "dense").offer(problem).refusal, "");
}

TEST(CudaOffers, WithoutTransformsNoTileMultipliesByZeros) {
  CollectingGpu gpu;
  const Registry registry = gpu.algorithms();
  const auto takes = [&](const char* name, const std::string& text, const char* config) {
    const auto has = [&](const char* flag) {
      return named(registry, name).find_config(Problem::parse(text + flag), config).has_value();
    };
    return std::pair(has(" allow_transforms=1"), has(" allow_transforms=0"));
  };
  const std::string narrow = "x=2x8x8x8 w=8x4x3x3 groups=2 pad=1 dtype=bf16";
  EXPECT_EQ(takes("grouped", narrow, "tile=1x1x8x8,groups=1x1,sums=1x1,warps=4"),
            std::pair(true, true));
  EXPECT_EQ(takes("grouped", narrow, "tile=1x1x8x8,groups=2x1,sums=1x1,warps=4"),
            std::pair(true, false));
}

TEST(CudaCorrelation, TapsThatMeetOnlyPaddingAreDropped) {
  const auto kept = [](const std::string& text) {
    const Correlation c =
        without_idle_taps(std::get<Correlation>(offer_correlation(Problem::parse(text))));
    return std::array<Index, 3>{c.axes[2].taps, c.pads[2], c.filter.origin};
  };
  using testing::ElementsAre;
  EXPECT_THAT(kept("x=1x1x33 w=1x1x3 pad=32 dilation=32"), ElementsAre(3, 32, 0));
  EXPECT_THAT(kept("x=1x1x33 w=1x1x3 pad=33 dilation=33"), ElementsAre(1, 0, 1));
  EXPECT_THAT(kept("x=1x1x2 w=1x1x7 pad=3"), ElementsAre(3, 1, 2));
  EXPECT_THAT(kept("backward_data x=1x1x2 w=1x1x7 pad=3"), ElementsAre(3, 1, 4));
  EXPECT_THAT(kept("backward_filter x=1x1x2 w=1x1x7 pad=3"), ElementsAre(7, 3, 0));
}

TEST(CudaDivisor, DividesEveryNumberBelowTwoToThe31) {
  constexpr std::uint64_t last = (std::uint64_t{1} << 31U) - 1;
  for (const std::uint64_t base :
       {1UL, 2UL, 3UL, 7UL, 56UL, 641UL, 65535UL, 65537UL, last / 2 + 2, last}) {
    const Divisor divisor = divisor_of(static_cast<Index>(base));
    for (const std::uint64_t number :
         {0UL, base - 1, base, last / base * base - 1, last / base * base, last}) {
      const auto sum = static_cast<unsigned>((number * divisor.multiplier >> 32U) + number);
      EXPECT_EQ(sum >> divisor.shift, number / base) << number << " / " << base;
    }
  }
}

// They are only tried if they are offered, so a change of the families can leave them useless.
TEST(GpuShippedRankings, AreReadableAndMostlyStillOffered) {
  CollectingGpu gpu;
  const CandidateSource source(gpu.algorithms());
  const ShippedRankings shipped(hopper_rankings());
  const std::span lines = hopper_rankings().subspan(1);
  EXPECT_EQ(decode_export_header(hopper_rankings().front()), lines.size());
  std::size_t offered = 0;
  for (const char* line : lines) {
    const Problem problem = Problem::parse(std::get<Ranking>(decode(line)).key.problem);
    const std::string winner = shipped.winner_for(problem);
    offered += std::ranges::any_of(source.enter(problem, Pin("")),
                                   [&](const auto& one) { return name_of(one.record) == winner; });
  }
  EXPECT_GT(offered, lines.size() * 3 / 4) << "run scripts/ship-rankings";
}

}  // namespace
}  // namespace faltung::cuda
