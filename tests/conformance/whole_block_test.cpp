// Every config that takes a block, fused or split, against separate layers in float64.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <deque>
#include <limits>
#include <random>

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "support/block_reference.hpp"
#include "support/expectations.hpp"
#include "support/gpu_layers.hpp"
#include "support/random_block.hpp"
#include "support/simd_target.hpp"
#include "support/tier.hpp"
#include "support/workbench.hpp"

namespace faltung::test {
namespace {

enum class BlockData : std::uint8_t { random, with_nans, far_from_zero };

class BlockCase {
 public:
  BlockCase(Backend& backend, const Problem& problem, BlockData data, std::uint64_t seed)
      : backend_(backend), problem_(problem), data_(data) {
    std::mt19937_64 random(seed);
    for (const OperandEntry& entry : problem.operands()) {
      Values& values = values_[entry.operand] = Values(entry.desc.element_count());
      const bool is_image =
          entry.operand == image_of(problem.pass()) || entry.operand == Operand::x2;
      const bool is_offset = data == BlockData::far_from_zero && entry.operand == Operand::bias;
      const bool is_centered =
          data == BlockData::far_from_zero && has(problem, Operand::saved_mean) &&
          (entry.operand == Operand::saved || entry.operand == Operand::saved_mean);
      for (double& value : values) {
        value = round_to(entry.desc.dtype, std::uniform_real_distribution(-1.0, 1.0)(random));
        if (is_offset && !entry.is_written()) value = 1000;
        if (is_centered) value = round_to(entry.desc.dtype, 1000 + 4 * value);
      }
      if (data == BlockData::with_nans && is_image && !values.empty()) {
        for (const std::size_t at : {random() % values.size(), values.size() - 1})
          values[at] = std::numeric_limits<double>::quiet_NaN();
      }
      if (entry.is_written()) continue;
      const GuardedTensor& input = inputs_.emplace_back(backend, entry.desc, values, edge);
      // Read back, since a broadcast keeps only some of the values.
      values = input.values();
      tensors_.set_address(entry, input.data());
    }
    expected_ = block_reference(problem, values_);
  }

  std::string find_fault(const Executable& plan) const {
    Tensors tensors = tensors_;
    std::deque<GuardedTensor> written;
    const bool has_beta = problem_.options().beta != 0;
    std::optional<GuardedTensor> residual;
    if (has_beta && data_ == BlockData::with_nans && plan.reads_residual() &&
        problem_.pass() <= Pass::backward_data)
      tensors.residual =
          residual
              .emplace(backend_, problem_.output(), values_.at(output_of(problem_.pass())), edge)
              .data();
    for (const OperandEntry& entry : problem_.operands()) {
      if (!entry.is_written()) continue;
      const bool has_old = has_beta && !residual && !is_summary(entry.operand);
      written.emplace_back(backend_, entry.desc, has_old ? values_.at(entry.operand) : Values(),
                           edge);
      tensors.set_address(entry, written.back().data());
    }
    const GuardedTensor workspace = scratch(plan.workspace_bytes());
    const GuardedTensor prepared = scratch(plan.prepared_bytes());
    if (plan.prepared_bytes() > 0 && data_ == BlockData::with_nans && reads(problem_, Operand::w)) {
      plan.prepare(std::exchange(tensors.w, prepared.data()), prepared.data(), workspace.data(),
                   backend_.own_stream());
      plan.run_prepared(tensors, workspace.data(), backend_.own_stream());
    } else {
      plan.run(tensors, workspace.data(), backend_.own_stream());
    }
    backend_.synchronize(backend_.own_stream());
    if (!workspace.untouched_outside() ||
        !std::ranges::all_of(written, &GuardedTensor::untouched_outside))
      return "it wrote outside an output or the workspace";
    const Values output = written.front().values();
    std::string fault = compare(output);
    if (fault.empty() && has(problem_, Operand::sum))
      return compare_sums(output, {written[1].values(), written[2].values()});
    if (!fault.empty() || !has(problem_, Operand::mean)) return fault;
    return compare_statistics(output, written[1].values(), written[2].values());
  }

 private:
  static constexpr GuardedTensor::Edge edge = GuardedTensor::Edge::end;

  GuardedTensor scratch(std::size_t bytes) const {
    return {
        backend_, TensorDesc::packed(DType::f64, std::int64_t(bytes + 255) / 256 * 32), {}, edge};
  }

  // As docs/problems.md states them.
  std::string compare(const Values& output) const {
    const Options& options = problem_.options();
    const BlockParts parts = block_parts(problem_);
    const auto type = std::size_t(problem_.dtype());
    const bool is_tf32 = problem_.dtype() == DType::f32 && options.math.allow_tf32;
    const double bound = std::array{1e-12, is_tf32 ? 1e-3 : 1e-5,
                                    options.math.allow_half_accumulation ? 1e-2 : 1e-3, 5e-3}[type];
    const int roundings = (is_tf32 ? 2 : 1) + int(parts.input_activation || parts.input_affine) +
                          int(parts.scale || parts.addend) + int(parts.norm) +
                          int(options.activation > Activation::relu) +
                          int(parts.activation_gradient);
    const double smallest = std::array{0x1p-1022, 0x1p-126, 0x1p-14, 0x1p-126}[type];
    std::array<double, 3> norms{};
    for (std::size_t at = 0; at < output.size(); ++at) {
      const double wanted = expected_.values[at];
      if (std::isnan(wanted) && std::isnan(output[at])) continue;
      const double error = std::abs(output[at] - wanted);
      if (!(error <= roundings * bound * expected_.totals[at] + smallest))
        return fmt::format("on data {}, element {} is {}, expected {}", int(data_), at, output[at],
                           wanted);
      norms = {std::hypot(norms[0], error), std::hypot(norms[1], wanted),
               std::hypot(norms[2], expected_.magnitudes[at])};
    }
    const double error = norms[0] / (std::max(norms[1], norms[2] / 2) + smallest);
    return error <= bound || data_ != BlockData::random ? ""
                                                        : fmt::format("the error is {:.2e}", error);
  }

  std::string compare_statistics(const Values& output, const Values& means,
                                 const Values& variances) const {
    const auto [wanted_means, wanted_variances] = statistics_of(problem_, output);
    for (std::size_t at = 0; at < means.size(); ++at) {
      const double mean = wanted_means[at];
      const double variance = wanted_variances[at];
      if (std::isnan(mean) && std::isnan(means[at]) && std::isnan(variances[at])) continue;
      if (std::abs(means[at] - mean) <= 1e-7 * std::abs(mean) + 1e-5 * std::sqrt(variance) &&
          std::abs(variances[at] - variance) <= 1e-4 * variance + 1e-13 * mean * mean) {
        continue;
      }
      return fmt::format("statistics {} are {} and {}, expected {} and {}", at, means[at],
                         variances[at], mean, variance);
    }
    return "";
  }

  std::string compare_sums(const Values& output, const std::array<Values, 2>& sums) const {
    const std::array<Values, 4> wanted = gradient_sums_of(problem_, values_, output);
    for (std::size_t at = 0; at < 2 * sums[0].size(); ++at) {
      const double got = sums.at(at % 2)[at / 2];
      const double sum = wanted.at(at % 2)[at / 2];
      if (std::isnan(sum) ? !std::isnan(got)
                          : !(std::abs(got - sum) <= 2e-6 * wanted.at(2 + at % 2)[at / 2] + 1e-37))
        return fmt::format("on data {}, sum {} of {} is {}, expected {}", int(data_), at % 2,
                           at / 2, got, sum);
    }
    return "";
  }

  Backend& backend_;
  const Problem& problem_;
  BlockData data_;
  BlockValues values_;
  std::deque<GuardedTensor> inputs_;
  Tensors tensors_;
  Expectation expected_;
};

class BlockHarness {
 public:
  BlockHarness(std::unique_ptr<Backend> backend, Registry registry) : backend_(std::move(backend)) {
    std::erase_if(registry,
                  [](const auto& one) { return one->is_vendors() || one->name() == "fft"; });
    for (const auto& one : registry) algorithms_.push_back(one.get());
    bench_ = std::make_unique<Workbench>(*backend_, std::move(registry));
  }

  /// With all algorithms, or with one.
  void check(const Problem& problem, std::uint64_t seed, std::string_view only = "") {
    SCOPED_TRACE(to_string(problem));
    EXPECT_EQ(Problem::parse(to_string(problem)), problem);
    std::vector<std::pair<const Algorithm*, Config>> subjects;
    for (const Algorithm* algorithm : algorithms_) {
      if (!only.empty() && algorithm->name() != only) continue;
      const std::vector<Config> configs = algorithm->offer(problem).configs;
      for (std::size_t at = 0; at < configs.size(); ++at) {
        if (is_huge_tier() || at == seed % configs.size())
          subjects.emplace_back(algorithm, configs[at]);
      }
    }
    ASSERT_FALSE(subjects.empty());
    std::deque<BlockCase> cases;
    for (const BlockData data :
         {BlockData::random, BlockData::with_nans, BlockData::far_from_zero}) {
      if (data != BlockData::far_from_zero || reads(problem, Operand::bias) ||
          has(problem, Operand::saved_mean))
        cases.emplace_back(*backend_, problem, data, seed);
    }
    for (const auto& [algorithm, config] : subjects) {
      SCOPED_TRACE(fmt::format("{}:{}", algorithm->name(), config.name));
      std::vector<ExecutablePtr> parts;
      parts.reserve(config.parts.size());
      for (const Problem& part : config.parts)
        parts.push_back(bench_->planner.choose(part, {.mode = Select::heuristic}).plan);
      const ExecutablePtr plan = algorithm->plan(problem, config, parts);
      for (const BlockCase& one : cases) EXPECT_EQ(one.find_fault(*plan), "");
      ++runs_[std::string(algorithm->name())];
      // The planner's own check has to agree.
      if (algorithm != subjects.front().first) continue;
      EXPECT_EQ(bench_->planner.verify(problem, *plan, seed).reason, "");
    }
  }

  void check_random(Flavour flavour, std::uint64_t first_seed, int count) {
    for (std::uint64_t seed = first_seed; count > 0; ++seed) {
      const std::optional<Problem> block = random_block(flavour, seed);
      if (!block) continue;
      check(*block, seed);
      --count;
    }
  }

  int runs_of(const std::string& algorithm) { return runs_[algorithm]; }

 private:
  std::unique_ptr<Backend> backend_;
  std::vector<const Algorithm*> algorithms_;
  std::unique_ptr<Workbench> bench_;
  std::map<std::string, int> runs_;
};

class WholeBlocks : public OnSimdTarget {};

TEST_P(WholeBlocks, OfEveryKind) {
  BlockHarness harness(cpu::make_backend(), cpu::make_registry());
  const int factor = is_huge_tier() ? 10 : 1;
  const auto first = std::uint64_t(std::countr_zero(std::uint64_t(GetParam()))) * 10000;
  harness.check_random(Flavour::anything, first, 130 * factor);
  harness.check_random(Flavour::depthwise, first, 10 * factor);
  harness.check_random(Flavour::tidy, first, 10 * factor);
  for (const char* name : {"simple", "split_prologue", "split_scale", "split_norm",
                           "split_statistics", "split_gradient"})
    EXPECT_GT(harness.runs_of(name), 10) << name;
}

TEST_P(WholeBlocks, PaddingModesNeedNoCopy) {
  BlockHarness harness(cpu::make_backend(), cpu::make_registry());
  int count = 0;
  for (const char* mode : {"reflect", "replicate", "circular"}) {
    for (const char* layer :
         {"x=2x8x9x12 w=24x8x3x5 pad=1x2", "x=1x16x3x4x5 w=3x16x3x3x3 pad=2:0x1x3:4 stride=1x2x1",
          "x=1x32x6x40 w=32x1x5x7 groups=32 pad=2x3", "x=2x12x50 w=8x12x3 dilation=9 pad=9",
          "backward_filter x=2x32x6x9 w=32x1x3x3 groups=32 pad=1"}) {
      const int before = harness.runs_of("indirect");
      harness.check(Problem::parse(fmt::format("{} layout=nhwc pad_mode={}", layer, mode)),
                    count++);
      EXPECT_GT(harness.runs_of("indirect"), before) << layer;
    }
  }
}

TEST_P(WholeBlocks, Bf16TakesAScaleAWideBiasAndAPaddingMode) {
  BlockHarness harness(cpu::make_backend(), cpu::make_registry());
  int count = 0;
  for (const char* layer : {"x=2x16x5x6 w=164x8x3x3 groups=2 pad=2 pad_mode=reflect",
                            "x=1x300x6x9 w=300x1x3x3 groups=300 pad=1",
                            "backward_data x=1x22x9 w=16x22x3 stride=2 beta=1"}) {
    for (const char* epilogue : {"", "bias=1 alpha=-2 activation=relu", "bias=1 bias_dtype=f32"}) {
      harness.check(Problem::parse(fmt::format(
                        "{} {} layout=nhwc dtype=bf16 scale=1 scale_dtype=f32", layer, epilogue)),
                    count++);
    }
  }
  EXPECT_EQ(harness.runs_of("indirect"), count);
}

TEST_P(WholeBlocks, AWideBiasGoesWithEveryOtherPart) {
  BlockHarness harness(cpu::make_backend(), cpu::make_registry());
  int count = 0;
  for (const char* text :
       {"x=2x3x9x8 w=20x3x3x3 stride=2 beta=0.5 bias_strides=-2", "x=2x0x5 w=3x0x2",
        "transposed x=1x8x5x4 w=8x6x3x3 stride=2 groups=2 addend=1 activation=silu",
        "x=1x32x6x9 w=32x1x3x3 groups=32 pad=1 activation=relu6",
        "x=2x8x11 w=12x8x3 norm=layer input_activation=relu statistics=channel",
        "backward_data x=2x8x5x6 w=4x8x3x3 saved=1 sums=channel activation=relu"}) {
    for (const char* type : {"f16", "bf16"}) {
      harness.check(
          Problem::parse(fmt::format("{} layout=nhwc dtype={} bias=1 bias_dtype=f32", text, type)),
          count++);
    }
  }
  EXPECT_GT(harness.runs_of("split_scale"), 0);
}

INSTANTIATE_TEST_SUITE_P(CpuConformance, WholeBlocks, OnSimdTarget::all(), OnSimdTarget::name_of);
INSTANTIATE_TEST_SUITE_P(Huge, WholeBlocks, OnSimdTarget::all(), OnSimdTarget::name_of);

class GpuWholeBlocks : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    FALTUNG_SKIP_WITHOUT_GPU();
    auto [backend, registry] = cuda::open_device(0, compiled_kernels());
    harness = std::make_unique<BlockHarness>(std::move(backend), std::move(registry));
  }

  void check_random(Flavour flavour, int count, const char* must_run) {
    harness->check_random(flavour, std::uint64_t{1000} * GetParam(), count);
    EXPECT_GT(harness->runs_of(must_run), 0);
  }

  std::unique_ptr<BlockHarness> harness;
};

TEST_P(GpuWholeBlocks, OwnKernelsOnBlocksOfEveryKind) {
  check_random(Flavour::anything, 14, "simple");
}

TEST_P(GpuWholeBlocks, OwnKernelsOnBundledBlocks) { check_random(Flavour::bundled, 10, "grouped"); }

TEST_P(GpuWholeBlocks, OwnKernelsOnWideBlocks) { check_random(Flavour::wide, 8, "split_prologue"); }

TEST_P(GpuWholeBlocks, OwnKernelsOnEachFusedPart) {
  const std::string kind =
      std::array{"dtype=bf16", "dtype=f16", "allow_tf32=1", "dtype=bf16"}.at(GetParam());
  const std::string layout = GetParam() == 3 ? "nchw" : "nhwc";
  std::uint64_t seed = GetParam();
  for (const char* text :
       {"x=1x32x2x9x20 x2=1x32x3x9x20 join=time w=96x32x3x3x3 pad=0x1x1 bias=1 norm=l2 "
        "norm_scale=1 activation=silu beta=1",
        "x=2x24x7x19 x2=2x40x7x19 upsample=2 w=48x64x3x3 pad=1 bias=1 statistics=4 "
        "input_scale=sample input_shift=sample input_activation=silu",
        "x=2x32x11x30 w=136x32x3x3 pad=1 pad_mode=reflect bias=1 addend=1 scale=1 activation=relu "
        "statistics=channel",
        "x=2x32x300 w=32x32x7 dilation=3 pad=9 pad_mode=circular bias=1 norm=layer norm_shift=1",
        "transposed x=1x32x6x9 w=32x64x4x4 stride=2 pad=1 norm=rms scale=1",
        "x=1x32x20x24 x2=1x16x20x24 w=3x48x7x7 pad=3 pad_mode=replicate scale=1",
        "x=2x3x20x24 w=40x3x3x3 scale=1 bias=1",
        "x=2x24x20x24 w=24x1x7x7 groups=24 pad=3 scale=1 beta=1",
        "x=2x72x10x12 w=264x72x1x1 scale=1 scale_dtype=f32 bias=1 alpha=2 activation=relu"}) {
    harness->check(Problem::parse(fmt::format("{} {} layout={}", text, kind, layout)), seed++);
  }
  for (const char* name : {"grouped", "thin", "depthwise", "toeplitz"})
    EXPECT_GT(harness->runs_of(name), 0) << name;
}

TEST_P(GpuWholeBlocks, AScaleAndABiasInF32) {
  const std::string kind =
      std::array{"dtype=bf16", "dtype=f16", "dtype=f16 beta=1", "dtype=bf16 beta=1"}.at(GetParam());
  for (const auto& [name, text] : std::vector<std::array<std::string, 2>>{
           {"dense", "x=2x32x11x30 w=72x32x3x3 pad=1"},
           {"pointwise", "x=2x72x10x12 w=264x72x1x1"},
           {"grouped", "x=2x32x11x30 w=32x8x3x3 groups=4 pad=1"},
           {"thin", "x=2x3x20x24 w=40x3x3x3"},
           {"depthwise", "x=2x24x20x24 w=24x1x3x3 groups=24 pad=1"},
           {"stacked", "x=2x16x11x30 w=24x16x3x3 pad=1"}}) {
    const int runs = harness->runs_of(name);
    harness->check(
        Problem::parse(fmt::format(
            "{} {} layout=nhwc scale=1 scale_dtype=f32 bias=1 bias_dtype=f32 activation=relu", text,
            kind)),
        GetParam(), name);
    EXPECT_GT(harness->runs_of(name), runs) << text;
  }
}

TEST_P(GpuWholeBlocks, OwnKernelsOnTheBlocksOfTraining) {
  const std::string kind =
      std::array{"dtype=bf16", "dtype=f16", "allow_tf32=1", "dtype=bf16 alpha=2"}.at(GetParam());
  for (const auto& [family, text] : training_blocks()) {
    if (GetParam() == 2 && !takes_f32(family, text)) continue;
    const int runs = harness->runs_of(family);
    harness->check(Problem::parse(fmt::format("{} {} layout=nhwc", text, kind)), GetParam(),
                   family);
    EXPECT_GT(harness->runs_of(family), runs) << text;
  }
}

INSTANTIATE_TEST_SUITE_P(Gpu, GpuWholeBlocks, testing::Range(0, 4));

}  // namespace
}  // namespace faltung::test
