#include "cuda/algorithms/fft/plan.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <utility>

#include "algorithm/preparing_plan.hpp"
#include "cuda/algorithms/fft/arguments.hpp"
#include "problem/accuracy.hpp"
#include "problem/checked.hpp"
#include "runtime/backend.hpp"

namespace faltung::cuda {
namespace {

constexpr int most_spectra_tile = 4;
constexpr Index inputs_per_batched_filter = 4;
// A warp sums a weak result about this many times as slowly as the plain kernel would.
constexpr Index outputs_per_weak_one = 24;
constexpr int mending_blocks_per_multiprocessor = 4;
// From this many on, a whole block sums a weak result.
constexpr Index many_taps = 2048;
constexpr int warps_per_block = spectra_threads / warp_size;
constexpr int moves_per_block = spectra_threads * moves_per_thread;

// One tensor, with its way to or from its spectra.
struct Side {
  PatchArguments patches;
  Index transforms;
  Kernel move = {};
  /// The patches that `fft` takes, which may go on into the next side's. Those then have none.
  Index batch = 0;
  Fft fft = {};
  /// In the workspace, or in a prepared filter.
  Index spectra_offset = 0;
  Index reals_offset = 0;
  Index segments_offset = 0;
};

class FftPlan final : public PreparingPlan {
 public:
  FftPlan(Gpu& gpu, const FftLibrary& library, const Problem& problem, const Correlation& c,
          const FftLayout& layout, std::shared_ptr<const GatedPlan> plain)
      : c_(c),
        layout_(layout),
        in_(image_side(true)),
        filter_(filter_side()),
        out_(image_side(false)),
        plain_(std::move(plain)) {
    Side& second = c.is_gradient() ? out_ : filter_;
    Side& result = c.is_gradient() ? filter_ : out_;
    result.patches.epilogue = c.epilogue;
    result.patches.bias_stride = c.bias_stride;
    for (Side* side : {&in_, &second, &result}) {
      const bool is_result = side == &result;
      side->move = gpu.load({"algorithms/fft/spectra.cuh",
                             fmt::format("move_patches<{}, {}>", device_type(c.dtype), is_result),
                             "PatchArguments", spectra_threads, 1, 0,
                             is_result || (side == &second && !prepares_filter())});
    }
    // The plain kernel's workspace and the filter come first, where a prepared one belongs.
    reserve(static_cast<Index>(plain_->workspace_bytes()));
    if (prepares_filter()) {
      plan_batch(library, {&second}, false);
      prepared_bytes_ = workspace_bytes_;
      plan_batch(library, {&in_}, false);
    } else {
      plan_batch(library, {&in_, &second}, false);
    }
    plan_batch(library, {&result}, true);
    fft_offset_ = reserve(Index(std::max(
        {in_.fft.workspace_bytes, filter_.fft.workspace_bytes, out_.fft.workspace_bytes})));
    plan_product(gpu);
    plan_guard(gpu, problem, result);
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }
  std::size_t prepared_bytes() const override { return prepared_bytes_; }

  void prepare(const void* w, void* prepared, void* workspace, Stream stream) const override {
    plain_->prepare(w, prepared, nullptr, stream);
    gather(filter_, w, prepared, stream);
    transform(filter_, prepared, workspace, stream);
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const override {
    const bool is_gradient = c_.is_gradient();
    const Side& second = is_gradient ? out_ : filter_;
    const Side& result = is_gradient ? filter_ : out_;
    void* const second_base = prepares_filter() ? const_cast<void*>(tensors.w) : workspace;
    GuardArguments guard = guard_;
    SpectraArguments& product = guard.product;
    product.first.data = at(workspace, in_.spectra_offset);
    product.second.data = at(second_base, second.spectra_offset);
    product.out.data = at(workspace, result.spectra_offset);
    guard.results.patches = at(workspace, result.reals_offset);
    guard.patches[0] = at<double>(workspace, in_.reals_offset);
    guard.patches[1] = at<double>(second_base, second.reals_offset);
    guard.segments[0] = at<Segment>(workspace, in_.segments_offset);
    guard.segments[1] = at<Segment>(second_base, second.segments_offset);
    // Only f64 has no precision to spare for a cruder bound.
    const bool measures_results = c_.dtype == DType::f64;
    if (measures_results) guard.segments[2] = at<Segment>(workspace, result.segments_offset);
    guard.weak = at<WeakList>(workspace, weak_offset_);

    Tensors plain = tensors;
    if (!prepares_filter() && plain_->prepared_bytes() > 0) {
      plain_->prepare(tensors.w, workspace, nullptr, stream);
      plain.w = workspace;
    }
    gather(in_, c_.pass == Pass::backward_data ? tensors.dy : tensors.x, workspace, stream);
    if (!prepares_filter()) gather(second, is_gradient ? tensors.dy : tensors.w, workspace, stream);
    transform(in_, workspace, workspace, stream);
    multiply_(ceil_div<Index>(product.count, spectra_threads), &product, stream);
    result.fft.run(product.out.data, guard.results.patches, at(workspace, fft_offset_), stream);
    if (measures_results) measure(result, workspace, nullptr, stream);
    screen_(blocks_for_warps(guard.segment_count), &guard, stream);
    mend_(mending_blocks_, &guard, stream);
    PatchArguments output = guard.results;
    output.tensor = tensors.out;
    output.bias = tensors.bias;
    output.gate = at<unsigned>(workspace, weak_offset_ + Index{offsetof(WeakList, gate)});
    result.move(ceil_div<Index>(output.count, moves_per_block), &output, stream);
    plain_->run_gated(output.gate, plain, workspace, stream);
  }

 private:
  template <class Value = void>
  static Value* at(void* memory, Index offset) {
    return reinterpret_cast<Value*>(static_cast<std::byte*>(memory) + offset);
  }

  static Index blocks_for_warps(Index warps) { return ceil_div<Index>(warps, warps_per_block); }
  Index segments_per_patch() const { return ceil_div<Index>(length(), segment_length); }
  Index segments_of(const Side& side) const { return side.batch * segments_per_patch(); }

  // A few filters cost less in the image's batch than the launches of their own would.
  bool prepares_filter() const {
    return !c_.is_gradient() && filter_.transforms * inputs_per_batched_filter > in_.transforms;
  }

  Index length() const {
    return Index{layout_.lengths[0]} * layout_.lengths[1] * layout_.lengths[2];
  }

  Index frequencies() const {
    int last = 2;
    while (layout_.lengths.at(last) == 1) --last;
    return length() / layout_.lengths.at(last) * (layout_.lengths.at(last) / 2 + 1);
  }

  Index reserve(Index bytes) {
    const Index offset = workspace_bytes_;
    workspace_bytes_ = checked_add(offset, round_up<Index>(bytes, Heap::allocation_alignment));
    return offset;
  }

  // The sides' patches follow each other, and the first transforms them all.
  void plan_batch(const FftLibrary& library, std::initializer_list<Side*> sides, bool is_inverse) {
    Side& first = **sides.begin();
    for (const Side* side : sides) first.batch += side->transforms;
    first.fft = library.plan({layout_.lengths, first.batch, is_inverse});
    const auto lay_out = [&](Index Side::* offset, Index patch_bytes) {
      Index next = reserve(first.batch * patch_bytes);
      for (Side* side : sides)
        side->*offset = std::exchange(next, next + side->transforms * patch_bytes);
    };
    lay_out(&Side::spectra_offset, frequencies() * 2 * Index{sizeof(double)});
    lay_out(&Side::reals_offset, length() * Index{sizeof(double)});
    lay_out(&Side::segments_offset, segments_per_patch() * Index{sizeof(Segment)});
  }

  Side begin_side(Index outers, int middles, int channels, bool is_channels_last) const {
    Side side{{}, outers * middles * channels};
    PatchArguments& patches = side.patches;
    patches.count = static_cast<unsigned>(side.transforms * length());
    // Eight reals fill a sector of the patches.
    const Index run = is_channels_last ? run_dividing(length(), 8) : length();
    patches.run = divisor_of(run);
    patches.runs = divisor_of(length() / run);
    patches.channels = divisor_of(channels);
    patches.middles = divisor_of(middles);
    return side;
  }

  Side image_side(bool is_input) const {
    const ImageLayout& layout = is_input ? c_.in : c_.out;
    const Image& image = layout.image;
    Side side = begin_side(layout_.tiles, 1, image.channels, layout.has_contiguous_channels());
    side.patches.channel_stride = image.strides.channel;
    side.patches.outer_stride = image.strides.outer;
    for (int axis = 0; axis < 3; ++axis) {
      const Window& window = c_.axes.at(axis);
      const int outputs = layout_.outputs.at(axis);
      side.patches.axes[axis] = {divisor_of(layout_.lengths.at(axis)),
                                 divisor_of(ceil_div(c_.out.image.space[axis], outputs)),
                                 divisor_of(is_input ? window.upsample : window.stride),
                                 outputs * window.stride,
                                 is_input ? c_.pads.at(axis) : 0,
                                 window.position(outputs - 1, is_input ? window.taps - 1 : 0) + 1,
                                 image.space[axis],
                                 image.strides.space[axis]};
    }
    return side;
  }

  Side filter_side() const {
    const Filter& filter = c_.filter;
    Side side = begin_side(c_.groups, c_.fan_out, c_.fan_in, filter.strides.channel == 1);
    side.patches.origin = filter.origin;
    side.patches.channel_stride = filter.strides.channel;
    side.patches.middle_stride = filter.strides.outer;
    side.patches.outer_stride = filter.group_stride;
    for (int axis = 0; axis < 3; ++axis) {
      const Window& window = c_.axes.at(axis);
      const int length = layout_.lengths.at(axis);
      side.patches.axes[axis] = {
          divisor_of(length),        {}, divisor_of(window.dilation), 0, 0, length, window.taps,
          filter.strides.space[axis]};
    }
    return side;
  }

  void plan_product(Gpu& gpu) {
    const Index ins = c_.in.image.channels;
    const Index outs = c_.out.image.channels;
    const Index group = Index{c_.fan_in} * c_.fan_out;
    const auto tiles = static_cast<int>(layout_.tiles);
    SpectraArguments& p = guard_.product;
    if (c_.is_gradient()) {
      p.first = {nullptr, 1, c_.fan_in, ins};
      p.second = {nullptr, 1, c_.fan_out, outs};
      p.out = {nullptr, 1, group, c_.fan_in};
    } else {
      p.first = {nullptr, ins, c_.fan_in, 1};
      p.second = {nullptr, c_.fan_in, group, 1};
      p.out = {nullptr, outs, c_.fan_out, 1};
    }
    p.rows = c_.is_gradient() ? c_.fan_in : tiles;
    p.summed = c_.is_gradient() ? tiles : c_.fan_in;
    p.columns = c_.fan_out;
    const int rows = c_.is_gradient() ? std::min(p.rows, most_spectra_tile) : most_spectra_tile;
    const int columns = std::min(p.columns, most_spectra_tile);
    p.frequencies = divisor_of(frequencies());
    p.column_tiles = divisor_of(ceil_div(p.columns, columns));
    p.groups = divisor_of(c_.groups);
    p.count = static_cast<unsigned>(frequencies() * p.column_tiles.value * c_.groups *
                                    ceil_div(p.rows, rows));
    multiply_ = gpu.load({"algorithms/fft/spectra.cuh",
                          fmt::format("multiply_spectra<{}, {}>", rows, columns),
                          "SpectraArguments", spectra_threads});
  }

  void plan_guard(Gpu& gpu, const Problem& problem, const Side& result) {
    const bool is_gradient = c_.is_gradient();
    guard_.results = result.patches;
    guard_.segment_count = static_cast<unsigned>(segments_of(result));
    guard_.segments_per_patch = divisor_of(segments_per_patch());
    guard_.middles = divisor_of(is_gradient ? c_.fan_out : c_.groups);
    guard_.inners = divisor_of(is_gradient ? c_.fan_in : c_.fan_out);
    guard_.is_gradient = is_gradient ? 1 : 0;
    for (int axis = 2, pitch = 1; axis >= 0; pitch *= layout_.lengths.at(axis--)) {
      const Window& window = c_.axes.at(axis);
      guard_.taps[axis] = divisor_of(window.taps);
      guard_.tap_pitches[axis] = window.taps > 1 ? pitch * window.dilation : 0;
    }
    guard_.bound = summation_bound(problem);
    guard_.root_of_terms =
        std::sqrt(problem.flops() / 2 / double(problem.output().element_count()));
    guard_.error = wide_transform_error(problem);
    guard_.tone_error = tone_error(guard_.root_of_terms);
    // A weight has too many terms for one warp.
    const Index most_weak =
        is_gradient ? 0 : problem.output().element_count() / outputs_per_weak_one;
    guard_.most_weak = static_cast<unsigned>(most_weak);
    weak_offset_ = reserve(Index{sizeof(WeakList)} + most_weak * Index{sizeof(unsigned)});
    mending_blocks_ =
        std::min(blocks_for_warps(most_weak),
                 Index{mending_blocks_per_multiprocessor} * gpu.limits().multiprocessors);
    measure_ = gpu.load({"algorithms/fft/guard.cuh", "measure_patches", "MeasureArguments",
                         spectra_threads, 1, 0, true});
    const auto load_for_warps = [&](const char* name, bool takes_blocks) {
      return gpu.load({"algorithms/fft/guard.cuh",
                       fmt::format("{}<{}>", name, takes_blocks ? warps_per_block : 1),
                       "GuardArguments", spectra_threads, 1, warps_per_block * sizeof(Segment),
                       true});
    };
    screen_ = load_for_warps("screen_patches", segments_per_patch() % warps_per_block == 0);
    mend_ = load_for_warps("mend_patches",
                           Index{c_.axes[0].taps} * c_.axes[1].taps * c_.axes[2].taps >= many_taps);
  }

  void measure(const Side& side, void* base, WeakList* weak, Stream stream) const {
    const MeasureArguments arguments{at<double>(base, side.reals_offset),
                                     at<Segment>(base, side.segments_offset),
                                     static_cast<unsigned>(segments_of(side)),
                                     guard_.segments_per_patch,
                                     static_cast<int>(length()),
                                     weak};
    measure_(blocks_for_warps(arguments.count), &arguments, stream);
  }

  static void gather(const Side& side, const void* tensor, void* base, Stream stream) {
    PatchArguments arguments = side.patches;
    arguments.tensor = const_cast<void*>(tensor);
    arguments.patches = at(base, side.reals_offset);
    side.move(ceil_div<Index>(arguments.count, moves_per_block), &arguments, stream);
  }

  void transform(const Side& side, void* base, void* workspace, Stream stream) const {
    measure(side, base, &side == &in_ ? at<WeakList>(workspace, weak_offset_) : nullptr, stream);
    side.fft.run(at(base, side.reals_offset), at(base, side.spectra_offset),
                 at(workspace, fft_offset_), stream);
  }

  Correlation c_;
  FftLayout layout_;
  Side in_;
  Side filter_;
  Side out_;
  std::shared_ptr<const GatedPlan> plain_;
  GuardArguments guard_{};
  Kernel multiply_;
  Kernel measure_;
  Kernel screen_;
  Kernel mend_;
  Index mending_blocks_ = 0;
  Index fft_offset_ = 0;
  Index weak_offset_ = 0;
  Index prepared_bytes_ = 0;
  Index workspace_bytes_ = 0;
};

}  // namespace

ExecutablePtr plan_fft(Gpu& gpu, const FftLibrary& library, const Problem& problem,
                       const Correlation& correlation, const FftLayout& layout,
                       std::shared_ptr<const GatedPlan> plain) {
  return std::make_shared<FftPlan>(gpu, library, problem, correlation, layout, std::move(plain));
}

}  // namespace faltung::cuda
