// Turns the C interface's arguments into the C++ one's. Each function throws InvalidArgument.
#pragma once

#include <optional>
#include <string_view>

#include "faltung/faltung.h"
#include "faltung/faltung.hpp"
#include "problem/checked.hpp"

namespace faltung::c {

template <class Value>
Value& required(std::string_view name, Value* pointer) {
  if (pointer == nullptr) reject("{} is null, expected a pointer", name);
  return *pointer;
}

Tensor tensor_from(std::string_view name, const DLTensor* tensor);
std::optional<Tensor> optional_tensor_from(std::string_view name, const DLTensor* tensor);

Pass pass_from(std::int64_t pass);

/// `image` tells the number of spatial axes. Refuses output padding.
Options options_from(const faltung_options* given, const TensorView& image);

struct TransposedOptions {
  Options options;
  Dims output_padding;
};

TransposedOptions transposed_options_from(const faltung_options* given, const TensorView& image);
Settings settings_from(const faltung_settings* given);
Selection selection_from(const faltung_selection* given);
void write_statistics(const Statistics& totals, faltung_statistics* target);

}  // namespace faltung::c
