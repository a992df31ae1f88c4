// The exceptions Faltung throws. It never aborts and never prints.
#pragma once

#include <stdexcept>

#pragma GCC visibility push(default)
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

/// Settings::interrupt stopped a choice; no output of that pass was written. Nothing has failed, so
/// it is no Error.
class Interrupted : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace faltung
#pragma GCC visibility pop
