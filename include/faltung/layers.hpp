// Lists of layers: lines of the text form, tables, benchdnn's lists, and the logs of oneDNN, MIOpen
// and cuDNN.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "faltung/device.hpp"
#include "faltung/problem.hpp"

#pragma GCC visibility push(default)
namespace faltung {

/// One pass of a layer. Name and family are empty where the list gives none.
struct Layer {
  std::string name;
  std::string family;
  Problem problem;
};

/// A layer, or a part of one, that a list has and Faltung cannot run.
struct Omission {
  std::string name;
  std::string reason;

  bool operator==(const Omission&) const = default;
};

struct LayerOptions {
  /// The passes to keep. When empty, a layer that names no pass gives forward, backward_data and
  /// backward_filter, and one that names a pass gives that.
  std::vector<Pass> passes = {};
  /// Fields of the text form for layers that leave them out, such as "dtype=bf16 layout=nhwc".
  std::string defaults = {};
  /// Replaces every layer's batch.
  std::optional<std::int64_t> batch = {};
  /// For the CPU, a table's cpu_batch column replaces its batch column, and 0 drops the row.
  std::optional<Device> device = {};
  /// Where benchdnn's --batch finds its files. Without one, no file is read.
  std::optional<std::string> folder = {};
  /// Without it, an omission is an error.
  std::function<void(const Omission&)> omit = {};
};

/// A longer list is refused, so a reader may stop one byte past this.
inline constexpr std::size_t most_layer_list_bytes = std::size_t{64} << 20U;

/// Tells the format from the contents. An error names the line and the cause.
std::vector<Layer> parse_layers(std::string_view contents, const LayerOptions& options = {});

}  // namespace faltung
#pragma GCC visibility pop
