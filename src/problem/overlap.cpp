#include "problem/overlap.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "problem/checked.hpp"
#include "problem/layout.hpp"

namespace faltung {
namespace {

// Decides whether the sum of step * count can hit a target, each count being in [0, most].
class BoundedSum {
 public:
  void add(std::int64_t step, std::int64_t most) {
    if (step == 0 || most == 0) return;
    int place = 0;
    while (place < size_ && terms_[place].step > step) ++place;
    if (place == size_ || terms_[place].step != step) {
      std::move_backward(terms_.begin() + place, terms_.begin() + size_,
                         terms_.begin() + size_ + 1);
      terms_[place] = {step, 0};
      ++size_;
    }
    terms_[place].most += most;
  }

  bool may_reach(std::int64_t target) { return search(0, target); }

 private:
  struct Term {
    std::int64_t step = 0;
    std::int64_t most = 0;
  };

  bool search(int first, std::int64_t target) {
    if (first == size_) return target == 0;
    if (--steps_left_ < 0) return true;
    const auto [step, most] = terms_[first];
    std::int64_t rest = 0;
    std::int64_t divisor = step;
    for (int later = first + 1; later < size_; ++later) {
      rest += terms_[later].step * terms_[later].most;
      divisor = std::gcd(divisor, terms_[later].step);
    }
    if (target % divisor != 0) return false;
    const std::int64_t highest = std::min(most, floor_div(target, step));
    for (auto count = std::max<std::int64_t>(0, ceil_div(target - rest, step)); count <= highest;
         ++count) {
      if (search(first + 1, target - count * step)) return true;
    }
    return false;
  }

  std::array<Term, std::size_t{2} * Dims::capacity + 1> terms_{};  // By falling step.
  int size_ = 0;
  int steps_left_ = 1'000'000;
};

// Whether each axis steps over all that the faster ones reach, as in nearly every real tensor.
bool is_nested(const TensorDesc& desc) {
  std::array<std::int64_t, Dims::capacity> steps{};
  std::array<std::int64_t, Dims::capacity> reaches{};
  const int rank = desc.shape.size();
  for (int axis = 0; axis < rank; ++axis) {
    steps[axis] = std::abs(effective_stride(desc, axis));
    reaches[axis] = steps[axis] * (desc.shape[axis] - 1);
  }
  for (int axis = 0; axis < rank; ++axis) {
    std::int64_t within = -reaches[axis];
    for (int other = 0; other < rank; ++other) {
      within += steps[other] <= steps[axis] ? reaches[other] : 0;
    }
    if (desc.shape[axis] > 1 && within >= steps[axis]) return false;
  }
  return true;
}

}  // namespace

bool overlaps_itself(const TensorDesc& desc) {
  if (desc.element_count() == 0 || is_nested(desc)) return false;
  // Two indices collide if they first differ on some axis, and the faster axes make up the gap.
  const AxisOrder order = memory_order(desc);
  for (int place = 0; place < desc.shape.size(); ++place) {
    const int axis = order[place];
    if (desc.shape[axis] == 1) continue;
    const std::int64_t step = std::abs(desc.strides[axis]);
    BoundedSum sum;
    sum.add(step, desc.shape[axis] - 2);
    std::int64_t target = -step;
    for (int faster = place + 1; faster < desc.shape.size(); ++faster) {
      const std::int64_t faster_step = std::abs(effective_stride(desc, order[faster]));
      sum.add(faster_step, 2 * (desc.shape[order[faster]] - 1));
      target += faster_step * (desc.shape[order[faster]] - 1);
    }
    if (target >= 0 && sum.may_reach(target)) return true;
  }
  return false;
}

bool overlap(const void* a, const TensorDesc& a_desc, const void* b, const TensorDesc& b_desc) {
  // All counts are in elements of the narrower type.
  const auto unit = std::int64_t(std::min(size_of(a_desc.dtype), size_of(b_desc.dtype)));
  const auto width_of = [&](const TensorDesc& desc) {
    return std::int64_t(size_of(desc.dtype)) / unit;
  };
  const auto units_of = [&](const TensorDesc& desc) {
    const Reach reach = reach_of(desc);
    return Reach{reach.begin * width_of(desc), reach.end * width_of(desc)};
  };
  const Reach a_reach = units_of(a_desc);
  const Reach b_reach = units_of(b_desc);
  if (a_reach.begin == a_reach.end || b_reach.begin == b_reach.end) return false;
  const auto distance = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(b) -
                                                  reinterpret_cast<std::uintptr_t>(a)) /
                        unit;
  if (distance + b_reach.begin >= a_reach.end || distance + b_reach.end <= a_reach.begin) {
    return false;
  }
  // Walk up from a's lowest element and down from b's highest, and see whether they can meet.
  BoundedSum sum;
  for (const TensorDesc* desc : {&a_desc, &b_desc}) {
    sum.add(1, width_of(*desc) - 1);
    for (int axis = 0; axis < desc->shape.size(); ++axis) {
      sum.add(std::abs(effective_stride(*desc, axis)) * width_of(*desc), desc->shape[axis] - 1);
    }
  }
  return sum.may_reach(distance + b_reach.end - 1 - a_reach.begin);
}

}  // namespace faltung
