#include "engine/algorithm_names.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "planner/select/pin.hpp"
#include "problem/checked.hpp"
#include "problem/text.hpp"

namespace faltung {
namespace {

void check_pin(const Pin& pin) {
  if (!pin.text.empty() && std::ranges::count(algorithm_names, pin.algorithm) == 0)
    reject("the algorithm is {}, expected one of {}", quote(pin.algorithm),
           fmt::join(algorithm_names, ", "));
  for (const std::string& part : pin.parts) check_pin(Pin(part));
}

}  // namespace

void check_algorithm_names(const Pins& pins) {
  for (const std::string* pin :
       {&pins.forward, &pins.backward_data, &pins.backward_filter, &pins.backward_bias}) {
    if (*pin != "auto") check_pin(Pin(*pin));
  }
}

}  // namespace faltung
