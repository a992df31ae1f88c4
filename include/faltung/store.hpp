// Upkeep of the rankings and compiled kernels on disk. An engine needs none of it to use the store.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "faltung/device.hpp"
#include "faltung/settings.hpp"

#pragma GCC visibility push(default)
namespace faltung {

struct StoredRecord {
  enum class Kind : std::uint8_t { ranking, kernel, unreadable };

  Kind kind = Kind::unreadable;
  /// Its file, or the exported file that holds it.
  std::string path;
  std::uint64_t bytes = 0;
  /// A ranking's device and library versions, or a kernel's compiler.
  std::string made_for;
  /// A ranking's problem, a kernel's name, or why the record cannot be read.
  std::string subject;
  /// The name of a ranking's fastest candidate.
  std::string pick;
};

/// Safe to use while engines in any process use the same store. Only the settings' `folder` is ever
/// changed, and in it only files that Faltung made. Failures throw.
class Store {
 public:
  struct Transfer {
    std::size_t records = 0;
    /// Damaged, missing, or of a newer format.
    std::size_t skipped = 0;
  };

  /// With `only`, every call sees just that model's rankings, and kernels if it is a GPU.
  explicit Store(const StoreSettings& settings = {}, std::optional<DeviceInfo> only = {});

  std::vector<StoredRecord> list() const;
  /// Writes one file, which import_from reads and StoreSettings::read_only accepts.
  Transfer export_to(const std::string& file) const;
  /// An imported record replaces one for the same problem and device.
  Transfer import_from(const std::string& file);
  /// Removes damaged records, those unused for `max_days`, and then those unused longest until the
  /// settings' max_bytes hold. Returns how many.
  std::size_t prune(std::optional<double> max_days = {});
  std::size_t clear();

 private:
  struct [[gnu::visibility("hidden")]] State;
  std::shared_ptr<State> state_;
};

}  // namespace faltung
#pragma GCC visibility pop
