#include "support/random_problem.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

namespace faltung::test {
namespace {

class Generator {
 public:
  Generator(Flavour flavour, std::uint64_t seed) : flavour_(flavour), random_(seed) {}

  Problem make() {
    dtype_ = static_cast<DType>(between(0, 3));
    if (is_tiled() && dtype_ == DType::f64 && (needs_tensor_cores() || chance(60)))
      dtype_ = DType::f16;
    layout_ = is(Flavour::depthwise) || chance(50) ? Layout::nhwc : Layout::nchw;
    auto pass = static_cast<Pass>(between(0, is(Flavour::depthwise) ? 1 : 2));
    if (is(Flavour::anything) && chance(8)) pass = Pass::backward_bias;
    choose_channels();
    choose_space();
    if ((is(Flavour::thin) && chance(25)) || (is(Flavour::pointwise) && chance(90))) make_patches();
    choose_epilogue(pass);

    const Dims y = Problem(Pass::forward, {packed(x_), packed(w_)}, options_).y().shape;
    Operands operands{view(x_, layout_, pass == Pass::backward_data),
                      view(w_, filter_layout(), pass == Pass::backward_filter),
                      view(y, layout_, pass == Pass::forward)};
    if (pass == Pass::backward_bias || (pass != Pass::backward_filter && chance(30))) {
      operands.bias = view(pass == Pass::backward_data ? x_[1] : y[1], Layout::nchw,
                           pass == Pass::backward_bias);
    }
    return {pass, operands, options_};
  }

 private:
  bool is(Flavour flavour) const { return flavour_ == flavour; }
  bool needs_tensor_cores() const {
    return is(Flavour::bundled) || is(Flavour::wide) || is(Flavour::thin);
  }
  bool is_tiled() const {
    return is(Flavour::banded) || is(Flavour::pointwise) || needs_tensor_cores();
  }
  std::int64_t between(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(random_() % (most - least + 1));
  }
  bool chance(int percent) { return between(0, 99) < percent; }
  template <class Value>
  Value one_of(std::initializer_list<Value> values) {
    return values.begin()[between(0, std::ssize(values) - 1)];
  }
  TensorDesc packed(const Dims& shape) const { return TensorDesc::packed(dtype_, shape); }

  std::int64_t group_channels() {
    if (is(Flavour::depthwise)) return 1;
    if (is(Flavour::banded)) return chance(85) ? 1 : one_of({2, 3, 4});
    if (is(Flavour::bundled)) return one_of({2, 3, 4, 4, 8, 12, 16, 24, 48});
    if (is(Flavour::wide)) return one_of({16, 19, 32, 36, 64, 72, 136});
    if (is(Flavour::thin)) return one_of({2, 9, 16, 24, 32, 72, 136});
    if (is(Flavour::pointwise)) return one_of({5, 16, 24, 40, 64, 72, 144, 264});
    if (is(Flavour::tidy)) return 8 * between(1, 4);
    if (is(Flavour::large)) return one_of({3, 17, 70, 270});
    if (is(Flavour::narrow)) return one_of({1, 1, 1, 2, 4, 5});
    if (is(Flavour::transformable))
      return options_.groups > 3 ? between(1, 2) : one_of({1, 8, 11, 16, 37});
    return chance(3) ? 0 : one_of({1, 1, 2, 3, 5, 8, 19});
  }

  void choose_channels() {
    options_.groups =
        is(Flavour::depthwise) ? one_of({1, 3, 6, 8, 20, 68, 132}) : one_of({1, 1, 1, 2, 3});
    if (is(Flavour::large) || is(Flavour::thin) || is(Flavour::pointwise)) options_.groups = 1;
    if (is(Flavour::narrow)) options_.groups = one_of({4, 8, 16, 21, 48});
    if (is(Flavour::transformable)) options_.groups = one_of({1, 1, 2, 16, 19});
    if (is(Flavour::banded)) options_.groups = one_of({1, 3, 6, 8, 16, 20});
    const std::int64_t in = group_channels();
    if (is(Flavour::bundled)) options_.groups = in > 12 ? between(1, 3) : one_of({1, 2, 5, 8});
    x_ = {is(Flavour::anything) && chance(3) ? 0 : between(1, 3), in * options_.groups};
    if (is(Flavour::wide) && chance(25)) x_[0] += 4;
    w_ = {(is(Flavour::bundled) && chance(60) ? in : group_channels()) * options_.groups, in};
    if (!is(Flavour::thin)) return;
    w_[chance(65) ? 1 : 0] = one_of({1, 1, 2, 3, 3, 3, 4, 7});
    x_[1] = w_[1];
  }

  std::int64_t choose_taps(int axes, int later_axes, bool suits_winograd) {
    if (is(Flavour::pointwise)) return 1;
    if (is(Flavour::thin) && axes < 3 && chance(35)) return one_of({4, 7, 8});
    if (is(Flavour::transformable) && later_axes < 2) {
      if (suits_winograd) return 3;
      return axes == 1 ? between(7, 40) : one_of({1, 2, 7, 8});
    }
    if (is(Flavour::banded) && axes < 3 && chance(60))
      return axes == 1 ? one_of({4, 31, 70, 260}) : one_of({5, 7, 13});
    if (is(Flavour::bundled) && axes == 1 && chance(30)) return 18;
    const bool is_long = is(Flavour::depthwise) && later_axes == 0 && chance(20);
    return is_long ? one_of({7, 31, 37, 48}) : one_of({1, 2, 3, 3, 3, axes < 3 ? 5 : 2});
  }

  bool has_few_channels() const {
    return w_[0] * w_[1] < (is(Flavour::wide) || is(Flavour::pointwise) ? 5000 : 1200);
  }

  void choose_space() {
    const auto axes = static_cast<int>(between(1, 3));
    const std::array<std::int64_t, 3> small{40, 13, 7};
    const std::array<std::int64_t, 3> large{400, 24, 8};
    const std::array<std::int64_t, 3> tiled{900, 44, 12};
    const bool has_room = is(Flavour::large) && w_[0] * w_[1] < 5000;
    const bool spreads = is_tiled() && has_few_channels() && chance(70);
    options_.stride = options_.dilation = options_.padding.before = options_.padding.after = {};
    const bool is_even = chance(is(Flavour::tidy) ? 75 : 40);
    const bool suits_winograd = is(Flavour::transformable) && chance(50);
    for (int axis = 0; axis < axes; ++axis) {
      const std::int64_t taps = choose_taps(axes, axes - 1 - axis, suits_winograd);
      const std::int64_t dilation = one_of({1, 1, 1, 1, 2, 3});
      const std::int64_t span = (taps - 1) * dilation + 1;
      const auto padding = [&] {
        return chance(10) && !is(Flavour::tidy) ? between(-2, span + 1) : between(0, span / 2);
      };
      const std::int64_t before = padding();
      const std::int64_t after = is_even ? before : padding();
      const std::int64_t most = spreads ? tiled[axes - 1] : (has_room ? large : small)[axes - 1];
      std::int64_t size = std::max(between(has_room ? most / 2 : 1, most), span - before - after);
      // Rows of whole vectors take other paths.
      if (is_tiled() && axis == axes - 1) size += -size & (one_of({1, 2, 4, 8, 8}) - 1);
      x_.push_back(size);
      w_.push_back(taps);
      options_.stride.push_back(is(Flavour::transformable) ? 1 : one_of({1, 1, 1, 2, 2, 3}));
      if (is_tiled() && chance(40)) options_.stride[axis] = 1;
      options_.dilation.push_back(dilation);
      options_.padding.before.push_back(before);
      options_.padding.after.push_back(after);
    }
    if (chance(15)) options_.padding = chance(50) ? same : causal;
    options_.flip = chance(25);
  }

  // Each output then has inputs of its own, and most inputs have an output.
  void make_patches() {
    const bool skips = is(Flavour::pointwise) && chance(25);
    options_.padding = 0;
    options_.dilation = 1;
    for (int axis = 2; axis < x_.size(); ++axis) {
      options_.stride[axis - 2] = skips ? 2 : w_[axis];
      x_[axis] = std::max(x_[axis], w_[axis]);
      if (chance(80)) x_[axis] -= x_[axis] % w_[axis];
    }
  }

  void choose_epilogue(Pass pass) {
    if (chance(30)) options_.alpha = one_of({2.0, -1.0, 0.3, 0.0});
    if (chance(30)) options_.beta = one_of({1.0, -2.0, 0.7});
    if ((pass == Pass::forward || pass == Pass::backward_data) && chance(30)) {
      options_.activation = static_cast<Activation>(between(1, 3));
    }
    options_.math = {chance(25), chance(25), chance(25), chance(40)};
    options_.math.allow_transforms |= is(Flavour::transformable) || (is_tiled() && chance(70));
    options_.math.allow_tf32 |= needs_tensor_cores() || (is_tiled() && chance(60));
  }

  Layout filter_layout() {
    const bool follows = is(Flavour::tidy) ? chance(85) : chance(50);
    return follows ? layout_ : one_of({Layout::oihw, Layout::ohwi, Layout::hwio});
  }

  // Packed, or with gaps, shuffled or reversed axes, broadcasts and a poor alignment.
  TensorDesc view(const Dims& shape, Layout layout, bool is_output) {
    TensorDesc desc = TensorDesc::packed(dtype_, shape, layout);
    if (is(Flavour::tidy) || chance(is_tiled() ? 80 : 55)) return desc;
    const bool keeps_channels = is(Flavour::depthwise);
    std::vector<int> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    std::ranges::stable_sort(order, {}, [&](int axis) { return desc.strides[axis]; });
    if (!keeps_channels && chance(30)) std::swap(order[0], order[between(0, shape.size() - 1)]);
    std::int64_t stride = !keeps_channels && chance(20) ? 2 : 1;
    for (const int axis : order) {
      const bool is_free = !keeps_channels || axis != 1;
      desc.strides[axis] = is_free && chance(10) ? -stride : stride;
      if (is_free && !is_output && chance(8)) desc.strides[axis] = 0;
      stride *= std::max<std::int64_t>(shape[axis], 1) + (chance(30) ? one_of({1, 4}) : 0);
    }
    if (chance(40)) desc.alignment = static_cast<int>(size_of(dtype_));
    return desc;
  }

  Flavour flavour_;
  std::mt19937_64 random_;
  DType dtype_ = DType::f32;
  Layout layout_ = Layout::nchw;
  Dims x_;
  Dims w_;
  Options options_;
};

}  // namespace

Problem random_problem(Flavour flavour, std::uint64_t seed) {
  return Generator(flavour, seed).make();
}

}  // namespace faltung::test
