#include "problem/names.hpp"

namespace faltung {
namespace {

template <class Enum, class Names>
std::string_view look_up(const Names& names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < std::size(names) ? names[index] : "unknown";
}

}  // namespace

std::string_view to_string(DType dtype) { return look_up(dtype_names, dtype); }
std::string_view to_string(Layout layout) { return look_up(layout_names, layout); }
std::string_view to_string(Activation activation) { return look_up(activation_names, activation); }
std::string_view to_string(Pass pass) { return look_up(pass_names, pass); }
std::string_view to_string(Operand operand) { return look_up(operand_names, operand); }

}  // namespace faltung
