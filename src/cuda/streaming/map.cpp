// The host side of map.cuh.
#include <algorithm>

#include "cuda/streaming/pixel_walk.hpp"
#include "cuda/streaming/streaming.hpp"
#include "cuda/tiling/plans.hpp"
#include "problem/block.hpp"
#include "problem/layout.hpp"

namespace faltung::cuda {
namespace {

static_assert(sizeof(MapArguments::addends) / sizeof(MapAddend) == ImageMap::most_addends);

// The copy kernels also transpose in vectors.
StreamingPass plan_as_copy(Gpu& gpu, const ImageMap& map) {
  Dims shift;
  while (shift.size() < map.y.shape.size()) shift.push_back(0);
  const Epilogue function{.activation = map.prologue.activation, .slope = map.prologue.slope};
  return {0, [copy = plan_copy(gpu, {map.x, map.y, shift, function})](
                 Addresses addresses, void* /*workspace*/, Stream stream) {
            copy(addresses[0], const_cast<void*>(addresses[1]), nullptr, stream);
          }};
}

MapShape shape_of(const ImageMap& map, const Gathering& gathering) {
  const bool is_along_channels = effective_stride(map.y, 1) == 1;
  const int axis = is_along_channels ? 1 : map.y.shape.size() - 1;
  int run = std::min(run_along(map.x, axis), run_along(map.y, axis));
  if (map.x2) run = std::min(run, run_along(*map.x2, axis));
  for (const auto& addend : map.addends) run = std::min(run, run_along(addend.desc, axis));
  const bool is_padded = gathering.padding_mode != PaddingMode::zeros;
  if (!is_along_channels && (gathering.upsample[2] > 1 || is_padded)) run = 1;
  PrologueKind prologue = prologue_kind_of(map.prologue.activation, gathering);
  prologue.coefficient_bytes = map.scale || map.shift ? sizeof(float) : 0;
  return {run, is_along_channels ? 1 : 0, int(map.addends.size()), prologue};
}

MapArguments arguments_of(const ImageMap& map, const Gathering& gathering, const MapShape& shape) {
  MapArguments arguments{};
  arguments.x.strides = strides_of(map.x);
  arguments.prologue = {0,
                        int(gathering.first_size),
                        nullptr,
                        gathering.second,
                        coefficients_of(map.scale),
                        coefficients_of(map.shift)};
  arguments.slope = map.prologue.slope;
  for (std::size_t at = 0; at < map.addends.size(); ++at)
    arguments.addends[at] = {nullptr, strides_of(map.addends[at].desc), map.addends[at].factor};
  arguments.y_strides = strides_of(map.y);
  std::array<Index, 3> sizes{1, 1, 1};
  const int lift = Dims::capacity - map.y.shape.size();
  for (int axis = 0; axis < 3; ++axis) {
    arguments.x.space[axis] = 1;
    if (axis < lift) continue;
    const int own = axis - lift + 2;
    const Index second = gathering.join_axis == axis && map.x2 ? map.x2->shape[own] : 0;
    arguments.x.space[axis] = int(map.x.shape[own] + second) * gathering.upsample[axis];
    arguments.pads[axis] = int(map.padding[map.padding.size() == 1 ? 0 : own - 2]);
    sizes.at(axis) = map.y.shape[own];
  }
  arguments.channels = divisor_of(map.y.shape[1]);
  arguments.height = divisor_of(sizes[1]);
  arguments.width = divisor_of(sizes[2] / (shape.is_along_channels != 0 ? 1 : shape.run));
  return arguments;
}

}  // namespace

StreamingPass plan_pass(Gpu& gpu, const ImageMap& map) {
  if (is_elementwise(map)) return plan_as_copy(gpu, map);
  const Gathering gathering = gathering_of(map.x, map.x2 ? &*map.x2 : nullptr, map.prologue);
  const MapShape shape = shape_of(map, gathering);
  TensorDesc walked = map.y;
  if (shape.is_along_channels == 0) {
    const Index planes = map.y.shape[0] * map.y.shape[1];
    walked.shape = {planes, shape.run, map.y.element_count() / planes / shape.run};
  }
  const WalkLaunch launch = walk_over(gpu, walked, shape.run, applying_strips);
  MapArguments planned = arguments_of(map, gathering, shape);
  planned.walk = launch.walk;
  const Kernel kernel = gpu.load({"streaming/map.cuh", instance_of("map_image", map.y.dtype, shape),
                                  "MapArguments", streaming_threads, 4});
  return {0, [=, blocks = launch.blocks](Addresses all, void* /*workspace*/, Stream stream) {
            const MapAddresses addresses(map, all);
            MapArguments arguments = planned;
            arguments.x.data = addresses.x;
            arguments.prologue.second = addresses.x2;
            arguments.prologue.scale.data = addresses.scale;
            arguments.prologue.shift.data = addresses.shift;
            for (std::size_t at = 0; at < addresses.addends.size(); ++at)
              arguments.addends[at].data = addresses.addends[at];
            arguments.y = addresses.y;
            kernel(blocks, &arguments, stream);
          }};
}

}  // namespace faltung::cuda
