// The host side of norm_terms.cuh.
#include <fmt/core.h>

#include <algorithm>

#include "cuda/streaming/arguments.hpp"
#include "cuda/streaming/streaming.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {
namespace {

template <class Op>
StreamingPass pass_of_threads(Gpu& gpu, const Op& op, std::string function,
                              std::string_view arguments_type, Index threads) {
  return {0, [op, blocks = ceil_div<Index>(threads, streaming_threads),
              kernel = gpu.load({"streaming/norm_terms.cuh", std::move(function), arguments_type,
                                 streaming_threads, 1})](Addresses addresses, void* /*workspace*/,
                                                         Stream stream) {
            const auto arguments = arguments_for(op, addresses);
            kernel(blocks, &arguments, stream);
          }};
}

}  // namespace

StreamingPass plan_pass(Gpu& gpu, const NormTable& table) {
  return pass_of_threads(gpu, table, "norm_table", "NormTableArguments",
                         norm_geometry_of(table.shape, table.groups).row());
}

StreamingPass plan_pass(Gpu& gpu, const NormGradientTerms& terms) {
  const NormGeometry geometry = norm_geometry_of(terms.shape, terms.groups);
  const int lanes = geometry.group_channels > 4 ? warp_size : 1;
  const Index threads =
      std::max<Index>(Index{geometry.row()} / geometry.group_channels * lanes, geometry.row());
  return pass_of_threads(gpu, terms, fmt::format("norm_gradient_terms<{}>", lanes),
                         "NormGradientArguments", threads);
}

}  // namespace faltung::cuda
