// The parts of a block, as problems and streaming operations share them. Checks throw
// InvalidArgument.
#pragma once

#include <optional>
#include <string_view>

#include "faltung/problem.hpp"
#include "problem/geometry.hpp"

namespace faltung {

/// Checks the steps of a prologue that move pixels, and gives them one spelling. The result is the
/// shape of the image.
Dims resolve_image(const TensorDesc& x, const std::optional<TensorDesc>& x2, Prologue& prologue);

/// The same without the checks.
Dims image_shape_of(const Dims& x, const TensorDesc* x2, const Prologue& prologue);

Strides strides_of(const TensorDesc& desc);
Gathering gathering_of(const TensorDesc& x, const TensorDesc* x2, const Prologue& prologue);

/// Checks the amounts against what the mode can give.
void check_padding(PaddingMode mode, const Dims& image, const Dims& before, const Dims& after);

/// Resets the numbers if there is no norm.
void resolve_norm(PixelNorm& norm, std::int64_t channels);

/// Both with one shape, or neither.
void expect_pair(std::string_view names, const std::optional<TensorDesc>& first,
                 const std::optional<TensorDesc>& second);

/// Packed f32, for each channel of the image or for each sample and channel.
void check_channel_floats(std::string_view name, TensorDesc& desc, const Dims& image);

void expect_packed_nhwc(std::string_view name, const TensorDesc& desc);

/// For an operand after the bias, in a problem that has its other operands and its options.
Role check_block_operand(const Problem& problem, Operand operand, TensorDesc& desc);

}  // namespace faltung
