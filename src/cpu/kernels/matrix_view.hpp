// A tensor seen as a matrix without being copied into one. The matrix of an image's patches is such
// a view: it holds most elements many times, and zeros where a tap falls in the padding.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/kernels/loops.hpp"

namespace faltung::cpu {

struct ViewAxis {
  Index extent = 1;
  Index stride = 0;
  /// The spatial axis of the image along which this axis moves, and how far per step. A step of 0
  /// means that it cannot lead into the padding.
  int spatial = 0;
  Index step = 0;
};

/// The rows or the columns of a view: up to four axes, counted through like digits.
class IndexSpace {
 public:
  /// Adds an axis that varies faster than all before it. Axes that continue each other in memory
  /// become one, which makes for longer runs.
  void append(const ViewAxis& axis) {
    size_ *= axis.extent;
    if (axis.extent == 1) return;
    ViewAxis& last = axes_.back();
    if (last.step == 0 && axis.step == 0 && last.stride == axis.extent * axis.stride) {
      last = {last.extent * axis.extent, axis.stride};
    } else {
      axes_ = {axes_[1], axes_[2], last, axis};
    }
  }

  Index size() const { return size_; }
  /// Slowest first. Unused ones lead, with an extent of 1.
  const std::array<ViewAxis, 4>& axes() const { return axes_; }
  const ViewAxis& fastest() const { return axes_.back(); }
  const ViewAxis& slowest() const {
    return *std::find_if(axes_.begin(), axes_.end() - 1,
                         [](const auto& axis) { return axis.extent != 1; });
  }

 private:
  std::array<ViewAxis, 4> axes_;
  Index size_ = 1;
};

/// Where an element lies in memory, and in the image that the view may reach out of.
struct Place {
  Index offset = 0;
  std::array<Index, 3> coordinates{};
};

struct MatrixView {
  IndexSpace rows;
  IndexSpace columns;
  Place origin;
  /// An element is zero unless 0 <= coordinate < limit on all three axes.
  std::array<Index, 3> limits{1, 1, 1};
  Index group_stride = 0;

  MatrixView transposed() const { return {columns, rows, origin, limits, group_stride}; }
};

/// Walks an IndexSpace without dividing at each step.
class Cursor {
 public:
  Cursor(const IndexSpace& space, Index index, const Place& origin)
      : axes_(space.axes()), place_(origin) {
    for (int axis = 3; axis >= 0 && index > 0; --axis) {
      move(axis, index % axes_[axis].extent);
      index /= axes_[axis].extent;
    }
  }

  const Place& place() const { return place_; }
  /// The elements from here to the end of the fastest axis.
  Index run_length() const { return axes_[3].extent - digits_[3]; }

  /// `count` is at most run_length().
  void advance(Index count) {
    move(3, count);
    for (int axis = 3; axis > 0 && digits_[axis] == axes_[axis].extent; --axis) {
      move(axis, -digits_[axis]);
      move(axis - 1, 1);
    }
  }

 private:
  void move(int axis, Index count) {
    digits_[axis] += count;
    place_.offset += count * axes_[axis].stride;
    place_.coordinates[axes_[axis].spatial] += count * axes_[axis].step;
  }

  const std::array<ViewAxis, 4>& axes_;
  std::array<Index, 4> digits_{};
  Place place_;
};

}  // namespace faltung::cpu
