#include "cuda/runtime/tensor_map.hpp"

#include <array>
#include <bit>

namespace faltung::cuda {
namespace {

// Apart from the rest of the driver, which need not be new enough to have them.
struct MapEncoders {
  const Library& library = driver().library;
  FALTUNG_IMPORT(cuTensorMapEncodeTiled);
  FALTUNG_IMPORT(cuTensorMapEncodeIm2col);
};

CUtensorMap encode_map(const MapEncoders& api, const TileSpec& spec, void* data) {
  const auto type =
      spec.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const std::array<cuuint32_t, 2> tile{cuuint32_t(mapped_row_bytes / spec.element_bytes),
                                       cuuint32_t(spec.rows)};
  constexpr std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  constexpr std::array<int, 2> no_padding{};
  constexpr auto interleave = CU_TENSOR_MAP_INTERLEAVE_NONE;
  constexpr auto swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
  constexpr auto promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  constexpr auto zeros = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  CUtensorMap map{};
  check(spec.has_one_row_axis
            ? api.cuTensorMapEncodeTiled(&map, type, 2, data, spec.extents.data(),
                                         spec.row_strides.data(), tile.data(), steps.data(),
                                         interleave, swizzle, promotion, zeros)
            : api.cuTensorMapEncodeIm2col(&map, type, 4, data, spec.extents.data(),
                                          spec.row_strides.data(), no_padding.data(),
                                          no_padding.data(), tile[0], tile[1], steps.data(),
                                          interleave, swizzle, promotion, zeros),
        "describe a tensor to TMA");
  return map;
}

}  // namespace

TensorMapper make_tensor_mapper(const Context& context, const TileSpec& spec) {
  static const MapEncoders api;
  return [&context, spec](const void* data) {
    const Context::Scope scope(context);
    void* first = static_cast<std::byte*>(const_cast<void*>(data)) + spec.origin_bytes;
    return std::bit_cast<TensorMap>(encode_map(api, spec, first));
  };
}

}  // namespace faltung::cuda
