// The checks behind Problem's constructors. Each throws InvalidArgument, naming what it was given.
// They are on the path of every call, so they work in place.
#pragma once

#include <cstdint>
#include <string_view>

#include "faltung/problem.hpp"

namespace faltung {

void check_pass(Pass pass);

/// Checks a tensor on its own, and lowers its alignment to at most full_alignment.
void check_tensor(std::string_view name, TensorDesc& desc, int least_rank, int most_rank);

/// Checks that `desc` has the type and shape that the other operands call for.
void expect_tensor(std::string_view name, const TensorDesc& desc, DType dtype, const Dims& shape);

/// Checks a bias or its gradient, for the channels of `image`. Beside a half type it may be f32.
void expect_bias(std::string_view name, const TensorDesc& bias, const TensorDesc& image);

/// Checks that a filter has the type and rank of the image, and at least one tap on each axis.
void expect_filter(std::string_view name, const TensorDesc& filter, std::string_view image_name,
                   const TensorDesc& image);

/// Spells out one value for each spatial axis, and checks their range.
void spell_out(std::string_view name, Dims& values, int axes, std::int64_t least);

/// Checks the prologue and the epilogue.
/// Resets a slope that its activation does not use.
void resolve_operations(Pass pass, Options& options);

void check_address(std::string_view name, const void* address, const TensorDesc& desc);

/// Checks that the outputs of one run are clear of the operands of another, which may be the same.
void check_apart(const Problem& problem, const Tensors& tensors, const Problem& other,
                 const Tensors& others);

/// Checks the addresses for one run: present, aligned as planned, and the outputs clear of the
/// rest.
void check_tensors(const Problem& problem, const Tensors& tensors, bool has_own_filter = false);

}  // namespace faltung
