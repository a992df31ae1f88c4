// A call's arguments as one string of bytes. Calls with equal keys differ only in their tensors'
// contents, and in addresses that are aligned alike.
#pragma once

#include <fmt/format.h>

#include "exchange.hpp"

namespace faltung::python {

class CallKey {
 public:
  void add_tensor(const DLTensor& tensor);

  /// Takes None, bools, integers, strings, and tuples and lists of them. False for anything else.
  bool add_value(nb::handle value, int depth = 0);

  std::string_view bytes() const { return {bytes_.data(), bytes_.size()}; }

 private:
  template <class... Numbers>
  void put(Numbers... numbers) {
    const std::array words{static_cast<std::int64_t>(numbers)...};
    bytes_.append(std::bit_cast<std::array<char, sizeof words>>(words));
  }

  bool add_integer(nb::handle value);
  bool add_text(nb::handle value);
  bool add_sequence(nb::handle value, int depth);

  fmt::basic_memory_buffer<char, 1024> bytes_;
};

}  // namespace faltung::python
