#include "cpu/kernels/move.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "problem/element.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/move.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, which includes this file again for each target.
#include <hwy/highway.h>

#include "cpu/kernels/convert-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

// Shuffles are cheapest within blocks of 16 bytes. Their names stand without hn::, since the scalar
// target lacks them.
template <class Tag>
constexpr Index block_lanes = 16 / sizeof(hn::TFromD<Tag>);

// A loop that takes `block` turns at once. Its last block overlaps the one before.
struct BlockedLoop : Loop {
  Index block = 1;
};

template <class From, class To, class Body>
HWY_INLINE void for_each_block(const From* from, To* to, std::array<BlockedLoop, 3> loops,
                               const Body& body) {
  const auto [outer, middle, inner] = loops;
  for (Index i = 0; i < outer.count; i += outer.block) {
    const Index first = std::min(i, outer.count - outer.block);
    for (Index j = 0; j < middle.count; j += middle.block) {
      const Index second = std::min(j, middle.count - middle.block);
      const From* const source = from + first * outer.from + second * middle.from;
      To* const target = to + first * outer.to + second * middle.to;
      const Index last = inner.count - inner.block;
#pragma GCC unroll 2
      for (Index k = 0; k < last; k += inner.block) {
        body(source + k * inner.from, target + k * inner.to);
      }
      body(source + last * inner.from, target + last * inner.to);
    }
  }
}

// One block of 16 bytes from each of several places, `stride` apart.
template <class Tag, class From>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag tag, const From* from, Index stride) {
  if constexpr (lanes_of<Tag> <= block_lanes<Tag>) {
    return load_widened(tag, from);
  } else {
    const hn::Half<Tag> half;
    const From* const upper = from + lanes_of<Tag> / block_lanes<Tag> / 2 * stride;
    return Combine(tag, load_blocks(half, upper, stride), load_blocks(half, from, stride));
  }
}

// Turns a vector's worth of rows, each one block long, into whole vectors.
template <class Tag, class From, class To>
HWY_INLINE void transpose_block(Tag tag, const From* from, Index from_stride, To* to,
                                Index to_stride) {
  constexpr int rows = block_lanes<Tag>;
  hn::Vec<Tag> values[rows];
#pragma GCC unroll 4
  for (int row = 0; row < rows; ++row) {
    values[row] = load_blocks(tag, from + row * from_stride, rows * from_stride);
  }
#pragma GCC unroll 2
  for (int round = 1; round < rows; round *= 2) {
    hn::Vec<Tag> mixed[rows];
#pragma GCC unroll 2
    for (int pair = 0; pair < rows / 2; ++pair) {
      mixed[2 * pair] = InterleaveLower(tag, values[pair], values[pair + rows / 2]);
      mixed[2 * pair + 1] = InterleaveUpper(tag, values[pair], values[pair + rows / 2]);
    }
#pragma GCC unroll 4
    for (int row = 0; row < rows; ++row) values[row] = mixed[row];
  }
#pragma GCC unroll 4
  for (int row = 0; row < rows; ++row) store_narrowed(values[row], tag, to + row * to_stride);
}

// The innermost loop has unit strides. Up to two vectors, as for a pixel of few channels, would not
// repay a loop of their own.
template <Index Lanes, class From, class To, class Body>
HWY_INLINE void for_each_vector(const From* from, To* to, const Slab& slab, const Body& body) {
  const auto [outer, across, along] = slab;
  const std::array<BlockedLoop, 3> runs{{{}, {outer}, {across}}};
  const Index last = along.count - Lanes;
  if (last == 0) {
    for_each_block(from, to, runs, body);
  } else if (last <= Lanes) {
    for_each_block(from, to, runs, [&](const From* source, To* target) HWY_ATTR {
      body(source, target);
      body(source + last, target + last);
    });
  } else {
    for_each_block(from, to, {{{outer}, {across}, {{along.count, 1, 1}, Lanes}}}, body);
  }
}

template <class Tag, class From, class To>
void copy_slab(Tag tag, const From* from, To* to, const Slab& slab) {
  for_each_vector<lanes_of<Tag>>(from, to, slab, [&](const From* source, To* target) HWY_ATTR {
    store_narrowed(load_widened(tag, source), tag, target);
  });
}

template <class Tag, class From, class To>
void transpose_slab(Tag tag, const From* from, To* to, const Slab& slab,
                    Index Loop::* tensor_side) {
  const auto [outer, across, along] = slab;
  // The tensor is walked in its own order, since scratch memory is in the cache anyway.
  std::array<BlockedLoop, 3> loops{{{outer}, {across, block_lanes<Tag>}, {along, lanes_of<Tag>}}};
  const auto distance = [&](int at) {
    return loops[at].count == loops[at].block ? std::numeric_limits<Index>::max()
                                              : std::abs(loops[at].*tensor_side);
  };
  for (const int at : {0, 1, 0}) {
    if (distance(at) < distance(at + 1)) std::swap(loops[at], loops[at + 1]);
  }
  const Index from_stride = along.from;
  const Index to_stride = across.to;
  for_each_block(from, to, loops, [&](const From* source, To* target) HWY_ATTR {
    transpose_block(tag, source, from_stride, target, to_stride);
  });
}

// Every other element. The second load starts one early, so that it ends on the last one.
template <class Tag, class From, class To>
void copy_even_elements(Tag tag, const From* from, To* to, const Slab& slab) {
  const auto [outer, across, along] = slab;
  for_each_block(from, to, {{{outer}, {across}, {along, lanes_of<Tag>}}},
                 [&](const From* source, To* target) HWY_ATTR {
                   const auto upper = Reverse2(tag, load_widened(tag, source + lanes_of<Tag> - 1));
                   store_narrowed(ConcatEven(tag, upper, load_widened(tag, source)), tag, target);
                 });
}

// False if the slab does not suit vectors.
template <class Tag, class From, class To>
bool move_vectors(Tag tag, const From* from, To* to, const Slab& slab, Index Loop::* tensor_side) {
  // Shuffles and conversions need whole blocks, which a plain copy does not.
  constexpr bool has_blocks = lanes_of<Tag> >= block_lanes<Tag>;
  const auto [outer, across, along] = slab;
  if constexpr (has_blocks || (std::is_same_v<From, To> && lanes_of<Tag> > 1)) {
    if (along.count < lanes_of<Tag>)
      return move_vectors(hn::Half<Tag>(), from, to, slab, tensor_side);
    if (along.from == 1) {
      copy_slab(tag, from, to, slab);
      return true;
    }
  }
  if constexpr (has_blocks) {
    if (across.from == 1 && across.count >= block_lanes<Tag>) {
      transpose_slab(tag, from, to, slab, tensor_side);
      return true;
    }
    if (along.from == 2) {
      copy_even_elements(tag, from, to, slab);
      return true;
    }
  }
  return false;
}

template <class From, class To, Index Loop::* TensorSide>
void move_slab(Pointer from, Pointer to, const Slab& slab) {
  const hn::ScalableTag<std::conditional_t<(sizeof(From) > sizeof(To)), From, To>> tag;
  // Half types meet f64 too seldom to repay vector code.
  if constexpr (sizeof(From) + sizeof(To) != 2 + sizeof(double)) {
    if (slab[2].to == 1 && move_vectors(tag, from.as<From>(), to.as<To>(), slab, TensorSide))
      return;
  }
  std::array<BlockedLoop, 3> loops{{{slab[0]}, {slab[1]}, {slab[2]}}};
  if (loops[2].count < 4 && loops[1].count > loops[2].count) std::swap(loops[1], loops[2]);
  for_each_block(from.as<From>(), to.as<To>(), loops,
                 [](const From* source, To* target) { *target = narrow_to<To>(*source); });
}

template <class Tag, class Real>
void clear_vectors(Tag tag, Real* data, const Slab& slab) {
  if constexpr (lanes_of<Tag> > 1) {
    if (slab[2].count < lanes_of<Tag>) return clear_vectors(hn::Half<Tag>(), data, slab);
  }
  for_each_vector<lanes_of<Tag>>(data, data, slab, [&](const Real*, Real* at) HWY_ATTR {
    hn::StoreU(hn::Zero(tag), tag, at);
  });
}

template <class Real>
void clear_slab(Pointer /*from*/, Pointer to, const Slab& slab) {
  Real* const data = to.as<Real>();
  if (slab[2].to == 1) {
    clear_vectors(hn::ScalableTag<Real>(), data, slab);
  } else {
    for_each_block(data, data, {{{slab[0]}, {slab[2]}, {slab[1]}}},
                   [](const Real*, Real* at) { *at = 0; });
  }
}

template <class Real>
void add_slab(Pointer from, Pointer to, const Slab& slab) {
  for_each_block(from.as<Real>(), to.as<Real>(), {{{slab[0]}, {slab[1]}, {slab[2]}}},
                 [](const Real* source, Real* target) { *target += *source; });
}

template <class Element, class Real>
MoveKernels moves_between() {
  return {move_slab<Element, Real, &Loop::from>, move_slab<Real, Element, &Loop::to>,
          clear_slab<Real>, add_slab<Real>};
}

}  // namespace

MoveKernels describe_moves(DType dtype, DType arithmetic) {
  return visit_element(dtype, [&]<class Element>(Element) {
    return arithmetic == DType::f64 ? moves_between<Element, double>()
                                    : moves_between<Element, ComputeType<Element>>();
  });
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_moves);

MoveKernels move_kernels(DType dtype, DType arithmetic) {
  return HWY_DYNAMIC_DISPATCH(describe_moves)(dtype, arithmetic);
}

}  // namespace faltung::cpu
#endif
