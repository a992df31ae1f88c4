// The text form split into its words, before they are read as a problem. Importers produce this
// too, so that every format shares one set of defaults and checks.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "faltung/problem.hpp"

namespace faltung {

struct Fields {
  /// A pass or "transposed"; empty when the text names none.
  std::string operation;
  std::map<std::string, std::string, std::less<>> values;
};

Fields split_fields(std::string_view text);

bool is_problem_field(std::string_view key);

/// No operation means the forward pass.
Problem problem_from(const Fields& fields);

}  // namespace faltung
