// Cuts an ImageMap into boxes, in each of which every tensor has one stride along each axis.
#pragma once

#include <array>
#include <vector>

#include "algorithm/streaming.hpp"

namespace faltung::cpu {

/// In elements, for the source, y, the scale, the shift and the addends.
using MapOffsets = std::array<Index, 4 + ImageMap::most_addends>;
enum MapTensor : std::uint8_t { map_source, map_result, map_scale, map_shift, map_addends };

struct MapLoop {
  Index count = 1;
  MapOffsets steps = {};
};

struct MapBox {
  /// Whether its source is x2.
  bool is_second = false;
  MapOffsets origins = {};
  /// The fastest in y first.
  std::array<MapLoop, Dims::capacity> loops;
};

std::vector<MapBox> boxes_of(const ImageMap& map);

}  // namespace faltung::cpu
