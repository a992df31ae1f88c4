// How an engine chooses, where it remembers, and how much scratch memory it may hold. What is left
// unset comes from the environment variable named beside it, and failing that from its default.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "faltung/device.hpp"
#include "faltung/problem.hpp"

#pragma GCC visibility push(default)
namespace faltung {

/// The first three are in rising effort. A ranking made with one serves those before it too.
enum class Select : std::uint8_t {
  /// Times nothing: a stored ranking if there is one, otherwise a cost model.
  heuristic,
  /// Times the promising candidates, within a time budget.
  tune,
  /// Times every candidate.
  exhaustive,
  /// As `tune`, but a call runs the best plan that is ready, and the races take a share of the time
  /// of later calls. A GPU's kernels compile on other threads meanwhile.
  deferred,
};

std::string_view to_string(Select mode);

/// Whether a layer is tuned again at a new batch or image size.
enum class Retune : std::uint8_t { never, when_far, always };

/// The algorithm for each pass, such as "cudnn", or one candidate as to_string names it. An empty
/// name is unset, and "auto" lifts a pin.
struct Pins {
  std::string forward = {};
  std::string backward_data = {};
  std::string backward_filter = {};
  std::string backward_bias = {};
};

/// The convolution of the framework that embeds the engine. The engine's pick has to beat it, and
/// it runs as the algorithm "host" where it is faster and passes the check, and while tuning is
/// pending.
struct HostKernel {
  /// Queues the work. Throws Error.
  using Run = std::function<void(Stream)>;

  /// With all that its speed and results depend on, such as a version. Stored times go by it.
  std::string name;
  /// Without `keeps_results` the runs are only timed, and may leave the outputs as they are. Throws
  /// Error for a problem that it cannot run.
  std::function<Run(const Problem&, const Tensors&, Device, bool keeps_results)> bind;
};

inline constexpr std::string_view host_algorithm = "host";

struct Selection {
  /// FALTUNG_SELECT. Default: deferred.
  std::optional<Select> mode = {};
  /// Default: when_far.
  std::optional<Retune> retune = {};
  /// After timing one problem for this long, `tune` starts no further candidate. Default: 1.
  std::optional<double> tuning_seconds = {};
  Pins pins = {};
  /// A pin that cannot be kept is an error. Default: another algorithm runs, and the log says so.
  std::optional<bool> strict = {};
  /// The most bytes of workspace for one call. Default: the engine's whole budget.
  std::optional<std::size_t> workspace_per_call = {};
  /// It does not race a pin, a prepared filter or a deterministic problem. Default: none.
  std::shared_ptr<const HostKernel> host = {};
  /// Races leave out the work that Plan::with_filter does ahead, which then keeps the plan's pick
  /// and times nothing. Default: no.
  std::optional<bool> prepares_filter = {};
};

/// The budget of each device, for all its streams and for tuning together.
struct WorkspaceLimit {
  /// When set, the other two do not count.
  std::optional<std::size_t> bytes = {};
  /// Of the memory that is free or already workspace, less the reserve.
  double share_of_free = 0.25;
  std::size_t reserve_bytes = std::size_t{256} << 20U;

  /// Reads bytes ("0", "512M", "2GiB"), a share ("10%") or a share and a reserve ("50%-1G").
  static WorkspaceLimit parse(std::string_view text);
};

/// The caller's source of workspace and of the tensors that tuning needs. Any thread may call it.
/// It must work for as long as the engine or one of its plans exists. What a CUDA graph still uses
/// after that is never released.
struct Allocator {
  /// Memory for work on the stream, aligned to 256 bytes, or null when there is no room.
  std::function<void*(std::size_t bytes, Device, Stream)> allocate = {};
  /// Called once no queued work uses the memory.
  std::function<void(void* memory, Device)> release = {};
  /// Whether a device's blocks may instead be released as soon as their work is queued, as with
  /// cudaFreeAsync. Each run there then takes a block of its own, and none is held between runs.
  std::function<bool(Device)> is_stream_ordered = {};
  /// What it holds unused and can hand out. A budget that is a share counts this as free.
  std::function<std::size_t(Device)> cached_bytes = {};
};

struct StoreSettings {
  /// FALTUNG_STORE. Default: "faltung" in the user's cache folder. With "", nothing is written.
  std::optional<std::string> folder = {};
  /// Folders or exported files, searched in this order after `folder`.
  std::vector<std::string> read_only = {};
  /// Past this size, the records of `folder` that have gone unused longest are removed.
  std::uint64_t max_bytes = std::uint64_t{512} << 20U;

  /// Reads "FOLDER[:READ_ONLY]...", where FOLDER may be "none".
  static StoreSettings parse(std::string_view text);
};

struct Settings {
  Selection selection = {};
  /// FALTUNG_WORKSPACE_LIMIT.
  std::optional<WorkspaceLimit> workspace_limit = {};
  Allocator allocator = {};
  StoreSettings store = {};
  /// A layer's first calls run a provisional, untimed choice. It is made again after this many.
  std::int64_t warmup_calls = 0;
  /// How many plans each device keeps ready. The one that has gone unused longest gives way.
  std::size_t max_plans = 1024;
  /// Fills Statistics::computing_seconds, at the cost of two events for each run on a GPU.
  bool time_runs = false;
  /// FALTUNG_LOG. Gets one line for each decision, one at a time. What it throws is dropped.
  std::function<void(std::string_view line)> log = {};
  /// Asked between candidates, on the thread that is choosing. On true, its call throws Interrupted
  /// and the unfinished ranking is dropped.
  std::function<bool()> interrupt = {};
};

}  // namespace faltung
#pragma GCC visibility pop
