// The exceptions Faltung throws. It never aborts and never prints.
#pragma once

#include <stdexcept>

namespace faltung {

/// A run failed: a device, a library or the memory ran out on valid input.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The input was bad. The message says what came and what was expected; no output was written.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

}  // namespace faltung
