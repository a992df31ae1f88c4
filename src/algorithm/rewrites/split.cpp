// The split forms of a block: one of its parts as a streaming pass, beside any algorithm for the
// rest. So every block runs on every device, and the fused forms have a rival.
#include "algorithm/rewrites/rewrites.hpp"
#include "algorithm/rewrites/split_plan.hpp"
#include "problem/layout.hpp"
#include "problem/streaming.hpp"

namespace faltung {
namespace {

constexpr std::string_view too_large_to_stream = "it takes fewer than 2^30 pixels and channels";

double bytes_of(const TensorDesc& desc) {
  return double(desc.element_count()) * double(size_of(desc.dtype));
}

TensorDesc with_channels_last(const TensorDesc& desc) {
  return TensorDesc::packed(desc.dtype, desc.shape, Layout::nhwc);
}

class SplitForm : public Algorithm {
 public:
  SplitForm(std::string_view name, SplitPasses passes) : name_(name), passes_(std::move(passes)) {}

  std::string_view name() const final { return name_; }
  std::string version() const final { return passes_.version; }

  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& parts) const final {
    const auto plan = std::make_shared<SplitPlan>(parts.front());
    if (problem.output().element_count() > 0) add_passes(problem, config.parts.front(), *plan);
    return plan;
  }

 protected:
  /// Its passes move about that many bytes.
  Config config_for(const Problem& rest, double bytes) const {
    return {.likely_seconds = bytes / passes_.bytes_per_second, .parts = {rest}, .is_detour = true};
  }

  StreamingPass pass_for(const StreamingOp& op) const { return passes_.plan(op); }

 private:
  virtual void add_passes(const Problem& problem, const Problem& rest, SplitPlan& plan) const = 0;

  std::string_view name_;
  SplitPasses passes_;
};

constexpr BlockParts prologue_parts{
    .input_activation = true, .padding_mode = true, .gather = true, .input_affine = true};

class SplitStatistics final : public SplitForm {
 public:
  explicit SplitStatistics(const SplitPasses& passes) : SplitForm("split_statistics", passes) {}

 private:
  BlockParts fusions() const override {
    BlockParts parts = prologue_parts;
    parts.scale = parts.wide_bias = parts.addend = parts.norm = parts.statistics = true;
    return parts;
  }

  Offer make_offer(const Problem& problem) const override {
    if (!has(problem, Operand::mean)) return refuse("there are no statistics");
    const TensorDesc& out = problem.output();
    if (!is_streamable(out.shape)) return refuse(std::string(too_large_to_stream));
    Operands operands = operands_of(problem);
    operands.mean = operands.variance = std::nullopt;
    return {{config_for({problem.pass(), operands, problem.options()},
                        (is_packed(out, Layout::nhwc) ? 1 : 3) * bytes_of(out))}};
  }

  void add_passes(const Problem& problem, const Problem& /*rest*/, SplitPlan& plan) const override {
    const TensorDesc& out = problem.output();
    const bool is_staged = !is_packed(out, Layout::nhwc);
    const TensorDesc image = is_staged ? with_channels_last(out) : out;
    const StreamingPass sum =
        pass_for(ImageStatistics{image, statistics_groups(*find_operand(problem, Operand::mean))});
    plan.after = [sum, own = plan.reserve(sum.workspace_bytes),
                  stage = is_staged ? pass_for(ImageMap{out, image}) : StreamingPass(),
                  staged = is_staged ? plan.reserve(image) : 0](
                     const Tensors& tensors, std::byte* workspace, Stream stream) {
      void* const x = stage.run ? workspace + staged : tensors.out;
      if (stage.run) run_pass(stage, stream, tensors.out, x);
      sum.run(std::array<const void*, 3>{x, tensors.mean, tensors.variance}, workspace + own,
              stream);
    };
  }
};

// The pass works on the output in place.
class SplitGradient final : public SplitForm {
 public:
  explicit SplitGradient(const SplitPasses& passes) : SplitForm("split_gradient", passes) {}

 private:
  static constexpr auto slots = std::to_array<std::pair<Operand, NormPass::Slot>>(
      {{Operand::saved, NormPass::x},
       {Operand::preactivation, NormPass::preactivation},
       {Operand::saved_mean, NormPass::mean},
       {Operand::saved_scale, NormPass::scale},
       {Operand::saved_shift, NormPass::shift},
       {Operand::sum, NormPass::sum},
       {Operand::product_sum, NormPass::product_sum}});

  BlockParts fusions() const override {
    BlockParts parts = prologue_parts;
    parts.scale = parts.wide_bias = parts.addend = parts.activation_gradient = true;
    return parts;
  }

  static bool changes_output(const Problem& problem) {
    return problem.options().activation != Activation::none || !has(problem, Operand::sum);
  }

  Offer make_offer(const Problem& problem) const override {
    if (!has(problem, Operand::saved)) return refuse("there is no activation's gradient");
    const TensorDesc& out = problem.output();
    if (!is_streamable(out.shape)) return refuse(std::string(too_large_to_stream));
    Operands operands = operands_of(problem);
    for (const auto& [operand, slot] : slots) optional_operand(operands, operand).reset();
    Options options = problem.options();
    options.activation = Activation::none;
    const int tensors =
        2 + int(changes_output(problem)) + int(has(problem, Operand::preactivation));
    return {{config_for({problem.pass(), operands, options}, tensors * bytes_of(out))}};
  }

  void add_passes(const Problem& problem, const Problem& /*rest*/, SplitPlan& plan) const override {
    const Options& options = problem.options();
    NormPass pass{{}, NormPass::Result::gradient, options.activation, options.slope};
    for (const auto& [operand, slot] : slots) pass.operands[slot] = desc_of(problem, operand);
    pass.operands[NormPass::dy] = problem.output();
    const bool writes = changes_output(problem);
    if (writes) pass.operands[NormPass::y] = problem.output();
    const StreamingPass finish = pass_for(pass);
    plan.after = [finish, writes, own = plan.reserve(finish.workspace_bytes)](
                     const Tensors& tensors, std::byte* workspace, Stream stream) {
      run_pass_in(workspace + own, finish, stream, tensors.saved, tensors.preactivation,
                  tensors.out, tensors.saved_mean, tensors.saved_scale, tensors.saved_shift,
                  tensors.sum, tensors.product_sum, writes ? tensors.out : nullptr);
    };
  }
};

class SplitNorm final : public SplitForm {
 public:
  explicit SplitNorm(const SplitPasses& passes) : SplitForm("split_norm", passes) {}

 private:
  BlockParts fusions() const override {
    BlockParts parts = prologue_parts;
    parts.scale = parts.wide_bias = parts.addend = parts.norm = true;
    return parts;
  }

  Offer make_offer(const Problem& problem) const override {
    if (!block_parts(problem).norm) return refuse("there is no norm");
    const TensorDesc& out = problem.output();
    if (!is_streamable(out.shape)) return refuse(std::string(too_large_to_stream));
    Operands operands = operands_of(problem);
    operands.norm_scale = operands.norm_shift = std::nullopt;
    Options options = problem.options();
    options.norm = {};
    options.activation = Activation::none;
    return {{config_for({problem.pass(), operands, options},
                        (is_packed(out, Layout::nhwc) ? 2 : 6) * bytes_of(out))}};
  }

  void add_passes(const Problem& problem, const Problem& /*rest*/, SplitPlan& plan) const override {
    const TensorDesc& out = problem.output();
    const Options& options = problem.options();
    const bool is_staged = !is_packed(out, Layout::nhwc);
    const TensorDesc image = is_staged ? with_channels_last(out) : out;
    plan.after = [norm = pass_for(ChannelNorm{
                      image, image, options.norm, desc_of(problem, Operand::norm_scale),
                      desc_of(problem, Operand::norm_shift), options.activation, options.slope}),
                  stage = is_staged ? pass_for(ImageMap{out, image}) : StreamingPass(),
                  restore = is_staged ? pass_for(ImageMap{image, out}) : StreamingPass(),
                  staged = is_staged ? plan.reserve(image) : 0](
                     const Tensors& tensors, std::byte* workspace, Stream stream) {
      void* const x = stage.run ? workspace + staged : tensors.out;
      if (stage.run) run_pass(stage, stream, tensors.out, x);
      run_pass(norm, stream, x, tensors.norm_scale, tensors.norm_shift, x);
      if (restore.run) run_pass(restore, stream, x, tensors.out);
    };
  }
};

// The rest gives the bare sums, and a pass does all of the epilogue. Or, where nothing else is in
// the way, the addend takes the place of the old output.
class SplitScale final : public SplitForm {
 public:
  explicit SplitScale(const SplitPasses& passes) : SplitForm("split_scale", passes) {}

 private:
  BlockParts fusions() const override {
    BlockParts parts = prologue_parts;
    parts.scale = parts.wide_bias = parts.addend = true;
    return parts;
  }

  static bool moves_addend(const Problem& problem) {
    const BlockParts parts = block_parts(problem);
    return !parts.scale && !parts.wide_bias && problem.options().beta == 0 &&
           problem.options().gamma != 0;
  }

  Offer make_offer(const Problem& problem) const override {
    if (!block_parts(problem).extends_epilogue())
      return refuse("there is no scale, addend or bias in f32");
    const TensorDesc& out = problem.output();
    if (!is_streamable(out.shape)) return refuse(std::string(too_large_to_stream));
    Operands operands = operands_of(problem);
    operands.scale = operands.addend = std::nullopt;
    Options options = problem.options();
    if (moves_addend(problem)) {
      options.beta = options.gamma;
      return {{config_for({problem.pass(), operands, options},
                          lies_like_output(problem) ? 0 : 2 * bytes_of(out))}};
    }
    if (options.beta != 0) set_operand(operands, output_of(problem.pass()), packed_like(out));
    operands.bias.reset();
    options.beta = 0;
    options.activation = Activation::none;
    return {{config_for({problem.pass(), operands, options}, 2 * bytes_of(out))}};
  }

  static bool lies_like_output(const Problem& problem) {
    const TensorDesc& out = problem.output();
    return *find_operand(problem, Operand::addend) == out && is_packed(out, nearest_layout(out));
  }

  void add_passes(const Problem& problem, const Problem& rest, SplitPlan& plan) const override {
    if (moves_addend(problem)) return move_addend(problem, plan);
    const Options& options = problem.options();
    const bool has_beta = options.beta != 0;
    ImageMap map{.x = rest.output(),
                 .y = problem.output(),
                 .prologue = {options.activation, options.slope},
                 .scale = desc_of(problem, Operand::scale),
                 .shift = problem.bias()};
    if (has_beta) map.addends.push_back({problem.output(), options.beta});
    if (const auto addend = desc_of(problem, Operand::addend))
      map.addends.push_back({*addend, options.gamma});
    const auto sums = [has_beta, offset = has_beta ? plan.reserve(rest.output()) : 0](
                          const Tensors& tensors, std::byte* workspace) {
      return has_beta ? workspace + offset : tensors.out;
    };
    plan.takes_residual = true;
    plan.before = [sums](Tensors tensors, std::byte* workspace, Stream /*stream*/) {
      tensors.out = sums(tensors, workspace);
      tensors.bias = tensors.residual = nullptr;
      return tensors;
    };
    plan.after = [sums, has_beta, finish = pass_for(map)](const Tensors& tensors,
                                                          std::byte* workspace, Stream stream) {
      run_pass(finish, stream, sums(tensors, workspace), tensors.scale, tensors.bias,
               has_beta ? old_output_of(tensors) : nullptr, tensors.addend, tensors.out);
    };
  }

  void move_addend(const Problem& problem, SplitPlan& plan) const {
    StreamingPass copy;
    if (!plan.takes_residual || !lies_like_output(problem))
      copy = pass_for(ImageMap{*find_operand(problem, Operand::addend), problem.output()});
    plan.before = [copy](Tensors tensors, std::byte* /*workspace*/, Stream stream) {
      if (copy.run) {
        run_pass(copy, stream, tensors.addend, tensors.out);
      } else {
        tensors.residual = tensors.addend;
      }
      return tensors;
    };
  }
};

// Padding with zeros stays with the rest.
class SplitPrologue final : public SplitForm {
 public:
  explicit SplitPrologue(const SplitPasses& passes) : SplitForm("split_prologue", passes) {}

 private:
  BlockParts fusions() const override {
    BlockParts parts = prologue_parts;
    // The sums may gain from a fused form where the prologue does not.
    parts.statistics = parts.activation_gradient = parts.bias_gradient = parts.mixed_types = true;
    return parts;
  }

  static TensorDesc image_for(const Problem& problem) {
    const TensorDesc& given = *find_operand(problem, image_of(problem.pass()));
    const BlockParts parts = block_parts(problem);
    if (!parts.gather && !parts.padding_mode) return packed_like(given);
    Dims shape = problem.image_shape();
    const Padding& padding = problem.options().padding;
    for (int axis = 2; axis < shape.size() && parts.padding_mode; ++axis)
      shape[axis] += padding.before[axis - 2] + padding.after[axis - 2];
    const bool has_channels_last =
        nearest_layout(given) == Layout::nhwc || nearest_layout(problem.y()) == Layout::nhwc;
    return TensorDesc::packed(given.dtype, shape, has_channels_last ? Layout::nhwc : Layout::nchw);
  }

  Offer make_offer(const Problem& problem) const override {
    const BlockParts parts = block_parts(problem);
    if (!parts.has_prologue()) return refuse("there is no prologue");
    if (const auto reason = refusal_to_convolve(problem)) return refuse(*reason);
    const TensorDesc image = image_for(problem);
    if (parts.reshapes_image() && !is_streamable(image.shape))
      return refuse(std::string(too_large_to_stream));
    Operands operands = operands_of(problem);
    set_operand(operands, image_of(problem.pass()), image);
    operands.x2 = operands.input_scale = operands.input_shift = std::nullopt;
    Options options = problem.options();
    options.prologue = {};
    if (parts.padding_mode) options.padding = 0;
    return {{config_for({problem.pass(), operands, options}, 2 * bytes_of(image))}};
  }

  void add_passes(const Problem& problem, const Problem& rest, SplitPlan& plan) const override {
    const Operand image = image_of(problem.pass());
    const Options& options = problem.options();
    const ImageMap map{*find_operand(problem, image),
                       *find_operand(rest, image),
                       options.prologue,
                       block_parts(problem).padding_mode ? options.padding.before : 0,
                       desc_of(problem, Operand::x2),
                       desc_of(problem, Operand::input_scale),
                       desc_of(problem, Operand::input_shift)};
    plan.before = [slot = input_slot(image), gather = pass_for(map), offset = plan.reserve(map.y)](
                      Tensors tensors, std::byte* workspace, Stream stream) {
      run_pass(gather, stream, tensors.*slot, tensors.x2, tensors.input_scale, tensors.input_shift,
               workspace + offset);
      tensors.*slot = workspace + offset;
      return tensors;
    };
  }
};

}  // namespace

void add_split_forms(Registry& registry, const SplitPasses& passes) {
  registry.push_back(std::make_unique<SplitStatistics>(passes));
  registry.push_back(std::make_unique<SplitGradient>(passes));
  registry.push_back(std::make_unique<SplitNorm>(passes));
  registry.push_back(std::make_unique<SplitScale>(passes));
  registry.push_back(std::make_unique<SplitPrologue>(passes));
}

}  // namespace faltung
