#include "cuda/algorithms/fft_plan.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "algorithm/preparing_plan.hpp"
#include "cuda/kernels/spectra.hpp"
#include "problem/checked.hpp"
#include "runtime/backend.hpp"

namespace faltung::cuda {
namespace {

constexpr int most_spectra_tile = 4;

// One tensor, with its way to or from its spectra.
struct Side {
  PatchArguments patches;
  Index transforms;
  Kernel move = {};
  Fft fft = {};
  /// Of its spectra, in the workspace.
  Index offset = 0;
};

class FftPlan final : public PreparingPlan {
 public:
  FftPlan(Gpu& gpu, const FftLibrary& library, const Correlation& c, const FftDraft& draft)
      : c_(c),
        draft_(draft),
        in_(image_side(true)),
        filter_(filter_side()),
        out_(image_side(false)) {
    Side& result = c.is_gradient() ? filter_ : out_;
    result.patches.epilogue = c.epilogue;
    result.patches.epilogue.alpha /= double(length());
    result.patches.bias_stride = c.bias_stride;
    const bool is_double = c.dtype == DType::f64;
    const Index real_bytes = is_double ? 8 : 4;
    Index most_transforms = 0;
    Index fft_bytes = 0;
    // The filter comes first, where a prepared one belongs.
    for (Side* side : {&filter_, &in_, &out_}) {
      const bool is_result = side == &result;
      side->move = gpu.load({"spectra.cuh",
                             fmt::format("move_patches<{}, {}>", device_type(c.dtype), is_result),
                             "PatchArguments", spectra_threads});
      side->fft = library.plan({draft.lengths, side->transforms, is_double, is_result});
      side->offset = reserve(side->transforms * frequencies() * 2 * real_bytes);
      most_transforms = std::max(most_transforms, side->transforms);
      fft_bytes = std::max(fft_bytes, Index(side->fft.workspace_bytes));
    }
    patches_offset_ = reserve(most_transforms * length() * real_bytes);
    fft_offset_ = reserve(fft_bytes);
    plan_product(gpu);
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }
  std::size_t prepared_bytes() const override { return c_.is_gradient() ? 0 : in_.offset; }

  void prepare(const void* w, void* prepared, void* workspace, Stream stream) const override {
    transform(filter_, w, prepared, workspace, stream);
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream stream) const override {
    const Side& result = c_.is_gradient() ? filter_ : out_;
    SpectraArguments product = product_;
    product.first.data = at(workspace, in_.offset);
    product.second.data =
        c_.is_gradient() ? at(workspace, out_.offset) : const_cast<void*>(tensors.w);
    product.out.data = at(workspace, result.offset);
    transform(in_, c_.pass == Pass::backward_data ? tensors.dy : tensors.x, product.first.data,
              workspace, stream);
    if (c_.is_gradient()) transform(out_, tensors.dy, product.second.data, workspace, stream);
    multiply_(ceil_div<Index>(product.count, spectra_threads), &product, stream);
    result.fft.run(product.out.data, at(workspace, patches_offset_), at(workspace, fft_offset_),
                   stream);
    move(result, tensors.out, tensors.bias, workspace, stream);
  }

 private:
  static void* at(void* workspace, Index offset) {
    return static_cast<std::byte*>(workspace) + offset;
  }

  Index length() const { return Index{draft_.lengths[0]} * draft_.lengths[1] * draft_.lengths[2]; }

  Index frequencies() const {
    int last = 2;
    while (draft_.lengths.at(last) == 1) --last;
    return length() / draft_.lengths.at(last) * (draft_.lengths.at(last) / 2 + 1);
  }

  Index reserve(Index bytes) {
    const Index offset = workspace_bytes_;
    workspace_bytes_ = checked_add(offset, round_up<Index>(bytes, Heap::allocation_alignment));
    return offset;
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
    Side side = begin_side(draft_.tiles, 1, image.channels, layout.has_contiguous_channels());
    side.patches.channel_stride = image.strides.channel;
    side.patches.outer_stride = image.strides.outer;
    for (int axis = 0; axis < 3; ++axis) {
      const Window& window = c_.axes.at(axis);
      const int outputs = draft_.outputs.at(axis);
      side.patches.axes[axis] = {divisor_of(draft_.lengths.at(axis)),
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
      const int length = draft_.lengths.at(axis);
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
    const auto tiles = static_cast<int>(draft_.tiles);
    SpectraArguments& p = product_;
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
    multiply_ = gpu.load({"spectra.cuh",
                          fmt::format("multiply_spectra<{}, {}, {}>",
                                      c_.dtype == DType::f64 ? "double" : "float", rows, columns),
                          "SpectraArguments", spectra_threads});
  }

  void move(const Side& side, void* tensor, const void* bias, void* workspace,
            Stream stream) const {
    PatchArguments arguments = side.patches;
    arguments.tensor = tensor;
    arguments.patches = at(workspace, patches_offset_);
    arguments.bias = bias;
    side.move(ceil_div<Index>(arguments.count, spectra_threads), &arguments, stream);
  }

  void transform(const Side& side, const void* tensor, void* spectra, void* workspace,
                 Stream stream) const {
    move(side, const_cast<void*>(tensor), nullptr, workspace, stream);
    side.fft.run(at(workspace, patches_offset_), spectra, at(workspace, fft_offset_), stream);
  }

  Correlation c_;
  FftDraft draft_;
  Side in_;
  Side filter_;
  Side out_;
  SpectraArguments product_{};
  Kernel multiply_;
  Index patches_offset_ = 0;
  Index fft_offset_ = 0;
  Index workspace_bytes_ = 0;
};

}  // namespace

ExecutablePtr plan_fft(Gpu& gpu, const FftLibrary& library, const Correlation& correlation,
                       const FftDraft& draft) {
  return std::make_shared<FftPlan>(gpu, library, correlation, draft);
}

}  // namespace faltung::cuda
