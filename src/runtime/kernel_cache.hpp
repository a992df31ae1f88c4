// Where a back end keeps what it has compiled, so that a later process need not compile it.
#pragma once

#include <memory>
#include <optional>
#include <string>

namespace faltung {

/// Together the fields hold everything that the binary depends on.
struct KernelKey {
  /// With its version, target and options.
  std::string compiler;
  std::string name;
  std::string source;

  bool operator==(const KernelKey&) const = default;
};

/// Safe to share between threads. A failure to read or write is a miss.
class KernelCache {
 public:
  virtual ~KernelCache() = default;
  virtual std::optional<std::string> find(const KernelKey& key) = 0;
  virtual void keep(const KernelKey& key, const std::string& binary) = 0;
  virtual void count_compilation() = 0;
  /// Waits, for a limited time, while another process holds the result for this key. Whoever is
  /// about to compile holds it, and looks once more.
  virtual std::shared_ptr<void> claim(const KernelKey& key) = 0;
};

}  // namespace faltung
