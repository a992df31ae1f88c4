#include "algorithm/streaming.hpp"

#include <algorithm>

#include "problem/layout.hpp"

namespace faltung {
namespace {

StoredAs stored_as(const std::optional<TensorDesc>& desc) {
  static_assert(int(StoredAs::f32) == int(DType::f32) && int(StoredAs::bf16) == int(DType::bf16));
  return desc ? static_cast<StoredAs>(desc->dtype) : StoredAs::absent;
}

FoldStrides fold_strides_of(const TensorDesc& w, bool is_transposed, Index groups) {
  const auto stride = [&](int axis) { return int(effective_stride(w, axis)); };
  FoldStrides strides{groups > 1 ? int(w.shape[0] / groups) * stride(0) : 0,
                      stride(is_transposed ? 1 : 0), stride(is_transposed ? 0 : 1)};
  for (int axis = 2; axis < w.shape.size(); ++axis)
    strides.taps[axis + 3 - w.shape.size()] = stride(axis);
  return strides;
}

}  // namespace

MapAddresses::MapAddresses(const ImageMap& map, Addresses addresses)
    : x(addresses.front()), y(const_cast<void*>(addresses.back())) {
  auto next = addresses.begin() + 1;
  x2 = map.x2 ? *next++ : nullptr;
  scale = map.scale ? *next++ : nullptr;
  shift = map.shift ? *next++ : nullptr;
  std::copy_n(next, map.addends.size(), addends.begin());
}

std::array<void*, NormPass::slots> addresses_by_slot(const NormPass& pass, Addresses addresses) {
  std::array<void*, NormPass::slots> by_slot{};
  auto next = addresses.begin();
  for (std::size_t slot = 0; slot < by_slot.size(); ++slot) {
    if (pass.operands[slot]) by_slot[slot] = const_cast<void*>(*next++);
  }
  return by_slot;
}

Dims walked_shape_of(const NormPass& pass) {
  const TensorDesc x = pass.operands[NormPass::x].value_or(TensorDesc());
  const auto is_per_sample = [](const auto& desc) { return desc && desc->shape.size() == 2; };
  return std::ranges::any_of(pass.operands, is_per_sample) ? x.shape : as_one_image(x);
}

NormGeometry norm_geometry_of(const Dims& shape, Index groups) {
  const auto group_channels = int(groups == 0 ? 1 : shape[1] / groups);
  double count = groups == 0 ? double(shape[0]) : group_channels;
  for (int axis = 2; axis < shape.size(); ++axis) count *= double(shape[axis]);
  return {groups == 0 ? 1 : int(shape[0]), int(shape[1]), group_channels, count};
}

NormTableArguments arguments_for(const NormTable& table, Addresses addresses) {
  NormTableArguments arguments{norm_geometry_of(table.shape, table.groups),
                               static_cast<const float*>(addresses[0]),
                               static_cast<const float*>(addresses[1]),
                               coefficients_of(table.weight),
                               coefficients_of(table.bias),
                               float(table.epsilon),
                               static_cast<float*>(const_cast<void*>(addresses.back()))};
  // One that is absent is not read.
  arguments.weight.data = addresses[2];
  arguments.bias.data = addresses[addresses.size() - 2];
  return arguments;
}

NormGradientArguments arguments_for(const NormGradientTerms& terms, Addresses addresses) {
  const NormGeometry geometry = norm_geometry_of(terms.shape, terms.groups);
  const auto at = [&](std::size_t place) {
    return static_cast<float*>(const_cast<void*>(addresses[place]));
  };
  const Index row = geometry.row();
  return {geometry,
          at(0),
          at(1),
          at(2) + NormTable::scale * row,
          at(2) + NormTable::inverse_deviation * row,
          terms.adds_samples ? geometry.channels : geometry.row(),
          at(3),
          at(4),
          at(5),
          at(6)};
}

bool is_elementwise(const ImageMap& map) {
  return map.x.shape == map.y.shape && !map.scale && !map.shift && map.addends.empty();
}

FoldGeometry fold_geometry_of(const Folding& folding) {
  const Dims& w = folding.w.shape;
  const auto first = int(w[0] / folding.groups);
  FoldGeometry geometry;
  geometry.outputs = folding.is_transposed ? int(w[1]) : first;
  geometry.inputs = folding.is_transposed ? first : int(w[1]);
  geometry.channels = geometry.outputs * int(folding.groups);
  geometry.leaves_filter = folding.leaves_filter ? 1 : 0;
  geometry.has_wide_bias = folding.has_wide_bias ? 1 : 0;
  const TensorDesc& folded = folding.leaves_filter ? folding.w : folding.folded;
  for (int axis = 2; axis < w.size(); ++axis) {
    geometry.taps[axis + 3 - w.size()] = int(w[axis]);
    geometry.upsample[axis + 3 - w.size()] = int(folded.shape[axis] - w[axis] + 1);
  }
  const bool is_upsampled = std::ranges::max(geometry.upsample) > 1;
  geometry.is_upsampled = is_upsampled ? 1 : 0;
  geometry.from = fold_strides_of(folding.w, folding.is_transposed, folding.groups);
  geometry.to = fold_strides_of(folded, folding.is_transposed || is_upsampled, folding.groups);
  return geometry;
}

FoldTerm fold_term_of(const ChannelTerm& term) {
  const bool is_per_channel = term.values && term.values->shape[0] > 1;
  return {nullptr, float(term.number), stored_as(term.values),
          static_cast<unsigned char>(is_per_channel), static_cast<unsigned char>(term.kind)};
}

Coefficients coefficients_of(const std::optional<TensorDesc>& desc) {
  if (!desc) return {};
  const int rank = desc->shape.size();
  return {nullptr, rank == 2 ? effective_stride(*desc, 0) : 0, effective_stride(*desc, rank - 1),
          stored_as(desc)};
}

}  // namespace faltung
