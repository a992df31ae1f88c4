#include "cpu/streaming/map_boxes.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "problem/layout.hpp"

namespace faltung::cpu {
namespace {

// Evenly spaced positions of y along one axis, whose sources are evenly spaced too.
struct AxisPiece {
  Index count;
  Index first;
  Index step;
  Index source;
  Index source_step;
  bool is_second;
};

// How one axis of y follows from x and x2.
struct MappedAxis {
  AxisPiece piece_at(Index position) const {
    const Index source = padded_source(mode, position - before, sizes * repeats) / repeats;
    const bool is_second = source >= first_size;
    return {1, position, repeats, is_second ? source - first_size : source, 0, is_second};
  }

  void add_padding(Index begin, Index end, std::vector<AxisPiece>& pieces) const {
    for (Index phase = begin; phase < std::min(end, begin + repeats); ++phase) {
      pieces.push_back(piece_at(phase));
      for (Index position = phase + repeats; position < end; position += repeats) {
        const AxisPiece next = piece_at(position);
        AxisPiece& last = pieces.back();
        if (last.count == 1) last.source_step = next.source - last.source;
        if (next.is_second == last.is_second &&
            next.source == last.source + last.count * last.source_step) {
          ++last.count;
        } else {
          pieces.push_back(next);
        }
      }
    }
  }

  std::vector<AxisPiece> pieces(Index count) const {
    std::vector<AxisPiece> all;
    add_padding(0, before, all);
    for (Index phase = 0; phase < repeats; ++phase) {
      all.push_back({first_size, before + phase, repeats, 0, 1, false});
      if (sizes > first_size)
        all.push_back(
            {sizes - first_size, before + first_size * repeats + phase, repeats, 0, 1, true});
    }
    add_padding(before + sizes * repeats, count, all);
    return all;
  }

  /// Of x, and of x and x2 together.
  Index first_size;
  Index sizes;
  Index repeats = 1;
  Index before = 0;
  PaddingMode mode = PaddingMode::zeros;
};

MappedAxis mapped_axis(const ImageMap& map, int axis) {
  const bool is_joined = map.x2 && axis == (map.prologue.join == JoinAxis::channels ? 1 : 2);
  const Index size = map.x.shape[axis];
  MappedAxis mapped{size, size + (is_joined ? map.x2->shape[axis] : 0)};
  if (axis < 2) return mapped;
  const auto along = [&](const Dims& values) { return values[values.size() == 1 ? 0 : axis - 2]; };
  mapped.repeats = along(map.prologue.upsample);
  mapped.before = along(map.padding);
  mapped.mode = map.prologue.padding_mode;
  return mapped;
}

// With 0 for the source.
MapOffsets strides_along(const ImageMap& map, int axis) {
  MapOffsets strides{};
  strides[map_result] = effective_stride(map.y, axis);
  for (const auto& [place, desc] : {std::pair(map_scale, map.scale), {map_shift, map.shift}}) {
    const Coefficients coefficients = coefficients_of(desc);
    if (axis < 2)
      strides[place] = axis == 0 ? coefficients.image_stride : coefficients.channel_stride;
  }
  for (std::size_t at = 0; at < map.addends.size(); ++at)
    strides.at(map_addends + at) = effective_stride(map.addends[at].desc, axis);
  return strides;
}

MapBox box_of(const ImageMap& map, const std::array<AxisPiece, Dims::capacity>& pieces) {
  const int rank = map.y.shape.size();
  MapBox box;
  box.is_second =
      std::any_of(pieces.begin(), pieces.begin() + rank, std::mem_fn(&AxisPiece::is_second));
  const TensorDesc& source = box.is_second && map.x2 ? *map.x2 : map.x;
  const AxisOrder order = memory_order(map.y);
  std::size_t used = 0;
  for (int place = rank - 1; place >= 0; --place) {
    const int axis = order[place];
    const AxisPiece& piece = pieces.at(axis);
    MapLoop loop{piece.count, strides_along(map, axis)};
    for (std::size_t at = 0; at < loop.steps.size(); ++at) {
      box.origins[at] += piece.first * loop.steps[at];
      loop.steps[at] *= piece.step;
    }
    box.origins[map_source] += piece.source * effective_stride(source, axis);
    loop.steps[map_source] = piece.source_step * effective_stride(source, axis);
    if (loop.count == 1) continue;
    MapLoop& faster = box.loops.at(std::max<std::size_t>(used, 1) - 1);
    const auto continues = [&](Index step, Index inner) { return step == inner * faster.count; };
    if (used > 0 && std::ranges::equal(loop.steps, faster.steps, continues)) {
      faster.count *= loop.count;
    } else {
      box.loops.at(used++) = loop;
    }
  }
  return box;
}

}  // namespace

std::vector<MapBox> boxes_of(const ImageMap& map) {
  std::vector<std::array<AxisPiece, Dims::capacity>> corners(1);
  for (int axis = 0; axis < map.y.shape.size(); ++axis) {
    const std::vector<AxisPiece> pieces = mapped_axis(map, axis).pieces(map.y.shape[axis]);
    for (auto corner : std::exchange(corners, {})) {
      for (const AxisPiece& piece : pieces) {
        corner.at(axis) = piece;
        corners.push_back(corner);
      }
    }
  }
  std::vector<MapBox> boxes(corners.size());
  std::ranges::transform(corners, boxes.begin(), [&](auto& one) { return box_of(map, one); });
  return boxes;
}

}  // namespace faltung::cpu
