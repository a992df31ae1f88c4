// A norm whose statistics are known, forward and backward.
#include <algorithm>

#include "cpu/kernels/norm_gradients.hpp"
#include "cpu/streaming/image_walk.hpp"
#include "cpu/streaming/streaming.hpp"
#include "problem/streaming.hpp"

namespace faltung::cpu {
namespace {

// The workspace holds the sums by slice, image and channel.
class NormPassPlan {
  using enum NormPass::Slot;
  using Slots = std::array<void*, NormPass::slots>;

 public:
  explicit NormPassPlan(const NormPass& pass)
      : pass_(pass),
        dtype_(pass.operands[x].value_or(TensorDesc()).dtype),
        walk_({dtype_, walked_shape_of(pass), {}}),
        moves_(move_kernels(dtype_, dtype_)) {
    for (std::size_t slot = 0; slot < NormPass::slots; ++slot) {
      const std::optional<TensorDesc>& desc = pass.operands[slot];
      if (!desc || desc->shape.size() == 1) continue;
      pitches_[slot] = desc->shape.size() == 2 ? walk_.channels : pixel_pitch_of(*desc);
    }
  }

  std::size_t workspace_bytes() const {
    if (!pass_.operands[sum]) return 0;
    return checked_mul(checked_mul(walk_.images * walk_.channels, walk_.slices), sizeof(Moments));
  }

  void operator()(Addresses addresses, void* workspace, Stream /*stream*/) const {
    const Slots slots = addresses_by_slot(pass_, addresses);
    auto* const partials = static_cast<Moments*>(workspace);
    walk_.for_each_slice([&](const Slice& slice) { run_slice(slice, slots, partials); });
    if (slots[sum] == nullptr) return;
    const Index all = walk_.images * walk_.channels;
    const Index results = pitches_[sum] == 0 ? walk_.channels : all;
    for (Index first = results; first < all * walk_.slices; first += results) {
      for (Index at = 0; at < results; ++at) {
        partials[at].sum += partials[first + at].sum;
        partials[at].squares += partials[first + at].squares;
      }
    }
    for (Index at = 0; at < results; ++at) {
      static_cast<float*>(slots[sum])[at] = float(partials[at].sum);
      static_cast<float*>(slots[product_sum])[at] = float(partials[at].squares);
    }
  }

 private:
  void run_slice(const Slice& slice, const Slots& slots, Moments* partials) const {
    const Index width = slice.channels.count;
    const Index length = walk_.run_pixels * width;
    std::array<Floats, NormPass::slots> copies;
    NormRun run{{}, pass_.result, {.activation = pass_.activation, .slope = pass_.slope}};
    for (std::size_t slot = 0; slot < NormPass::slots; ++slot) {
      if (slots[slot] == nullptr && slot != y) continue;
      float* const own = run.arrays[slot] = copies[slot].data();
      std::fill_n(own, std::min(streamed_run, round_up<Index>(length, line_bytes / sizeof(float))),
                  0.0F);
      if (slot < mean || slot >= sum) continue;
      const float* const from =
          static_cast<const float*>(slots[slot]) + slice.image * pitches_[slot];
      for (Index first = 0; first < length; first += width)
        std::copy_n(from + slice.channels.first, width, own + first);
    }
    for (Index done = 0; done < slice.pixels.count; done += walk_.run_pixels)
      run_pixels(slice, done, slots, copies, run);
    if (slots[sum] == nullptr) return;
    Moments* const own = partials + (slice.number * walk_.images + slice.image) * walk_.channels +
                         slice.channels.first;
    std::fill_n(own, width, Moments{});
    for (Index first = 0; first < length; first += width) {
      for (Index at = 0; at < width; ++at) {
        own[at].sum += copies[sum][first + at];
        own[at].squares += copies[product_sum][first + at];
      }
    }
  }

  void run_pixels(const Slice& slice, Index done, const Slots& slots,
                  std::array<Floats, NormPass::slots>& copies, NormRun& run) const {
    const Index width = slice.channels.count;
    const Index pixels = std::min(walk_.run_pixels, slice.pixels.count - done);
    const Index count = pixels * width;
    const auto in_tensor = [&](std::size_t slot) {
      const Index pixel = slice.image * walk_.pixels + slice.pixels.first + done;
      return Pointer{static_cast<std::byte*>(slots[slot]), Index(size_of(dtype_))} +
             (pixel * pitches_[slot] + slice.channels.first);
    };
    const auto is_whole = [&](std::size_t slot) { return pixels == 1 || pitches_[slot] == width; };
    const auto is_direct = [&](std::size_t slot) {
      return slots[slot] != nullptr && is_whole(slot) && needs_no_copy(in_tensor(slot), count);
    };
    const Slab row{Loop{}, Loop{}, {count, 1, 1}};
    for (std::size_t slot = x; slot < mean; ++slot) {
      if (slots[slot] == nullptr) continue;
      run.arrays[slot] = is_direct(slot) ? in_tensor(slot).as<float>() : copies[slot].data();
      if (is_direct(slot)) continue;
      moves_.load(
          in_tensor(slot), ImageWalk::pointer_to(copies[slot]),
          is_whole(slot) ? row : Slab{Loop{}, {pixels, pitches_[slot], width}, {width, 1, 1}});
    }
    // The sums still need x, which y may overwrite.
    const bool writes_directly = is_direct(y) && (slots[sum] == nullptr || slots[y] != slots[x]);
    run.arrays[y] = writes_directly ? in_tensor(y).as<float>() : copies[y].data();
    kernels_.map(run, count);
    const Pointer results = ImageWalk::pointer_to(copies[y]);
    if (slots[sum] != nullptr && dtype_ != DType::f32) {
      Floats rounded;
      const Pointer narrow{ImageWalk::pointer_to(rounded).address, Index(size_of(dtype_))};
      moves_.store(results, narrow, row);
      moves_.load(narrow, results, row);
    }
    if (slots[sum] != nullptr) kernels_.add_products(run, count);
    if (slots[y] != nullptr && !writes_directly) moves_.store(results, in_tensor(y), row);
  }

  NormPass pass_;
  DType dtype_;
  ImageWalk walk_;
  MoveKernels moves_;
  /// Between the pixels of an image, or between the samples of a coefficient.
  std::array<Index, NormPass::slots> pitches_{};
  NormGradientKernels kernels_ = norm_gradient_kernels();
};

}  // namespace

StreamingPass plan_pass(const NormPass& pass) {
  const NormPassPlan plan(pass);
  return {plan.workspace_bytes(), plan};
}

}  // namespace faltung::cpu
