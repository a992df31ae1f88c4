// Scratch memory for one device: a grow-only buffer per stream, shared by all layers, under one
// budget. A stream-ordered heap is such a cache itself, so from one of those each run gets a new
// block. Safe to share between threads, each of which holds one lease at a time.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "faltung/settings.hpp"
#include "runtime/memory.hpp"

namespace faltung {

/// How hard a lease tries when the budget is taken.
enum class Claim : std::uint8_t {
  /// There is a fallback. It leaves other streams their buffers unless they have gone quiet.
  modest,
  /// It frees other streams' buffers, and waits for other leases.
  firm,
  /// Like firm, but a share is one of all memory, since what is free differs from run to run.
  repeatable,
};

class Workspace {
  struct Slot {
    std::uintptr_t queue = 0;
    Memory memory = {};
    bool taken = false;
    std::uint64_t last_lease = 0;
  };
  struct GiveBack {
    Workspace* owner;
    void operator()(Slot* slot) const { owner->give_back(*slot); }
  };

 public:
  /// A stream is quiet, and a refusal is forgotten, after this many leases.
  static constexpr std::uint64_t patience = 128;

  /// Holds a buffer while one run is being queued. The stream's order protects it after that.
  class Lease {
   public:
    void* data() const { return slot_ ? slot_->memory.data() : nullptr; }
    std::size_t size() const { return slot_ ? slot_->memory.size() : 0; }

   private:
    friend class Workspace;
    std::unique_ptr<Slot, GiveBack> slot_{nullptr, GiveBack{}};
  };

  struct Usage {
    std::size_t held = 0;
    std::size_t peak = 0;
  };

  Workspace(Backend& backend, Heap& heap, const std::optional<WorkspaceLimit>& limit)
      : backend_(backend),
        heap_(heap),
        limit_(limit.value_or(WorkspaceLimit())),
        has_default_limit_(!limit) {}

  std::size_t budget(Claim claim) const;
  Usage usage() const { return {held_, peak_}; }

  /// Absent when the budget or the memory does not allow it. Threads that use one stream at the
  /// same moment get a buffer each if there is room, and otherwise take turns.
  std::optional<Lease> lease(Stream stream, std::size_t bytes, Claim claim);
  /// For the planner: a firm claim under an earlier answer of budget(). The memory goes back to
  /// `heap` when the lease ends. Throws OutOfMemory.
  Lease borrow(Heap& heap, std::size_t bytes, std::size_t budget);
  /// A graph may run on any stream at any time, so it gets buffers of its own. They and `plan` stay
  /// until the graph is gone. Nothing is freed here, since that would synchronise.
  std::optional<Lease> lease_for_graph(GraphId id, Stream stream, std::size_t bytes, Claim claim,
                                       std::shared_ptr<const void> plan);

  /// Frees all that no lease and no graph holds.
  void trim();
  bool serves_graphs() const;

 private:
  struct Graph {
    GraphId id = 0;
    std::weak_ptr<void> life = {};
    std::list<Slot> slots = {};
    std::set<std::shared_ptr<const void>> plans = {};
  };

  std::size_t budget_locked(Claim claim) const;
  static Slot* find_idle(std::list<Slot>& slots, std::uintptr_t queue, std::size_t bytes);
  Lease take(Slot& slot);
  void give_back(Slot& slot);
  bool was_refused(std::size_t bytes, Claim claim) const;
  void refuse(std::size_t bytes, Claim claim);
  std::optional<Lease> lease_for_single_run(Stream stream, std::size_t bytes, Claim claim);
  std::optional<Lease> acquire(Heap& heap, std::uintptr_t queue, Stream stream, std::size_t bytes,
                               Claim claim, std::optional<std::size_t> known_budget);
  bool make_room(std::uintptr_t queue, std::size_t bytes, std::size_t budget, Claim claim);
  Slot* allocate(Heap& heap, std::list<Slot>& slots, std::uintptr_t queue, Stream stream,
                 std::size_t bytes);
  template <class Predicate>
  void free_slots(const Predicate& should_go);
  void free_dead_graphs();
  Graph& graph_for(GraphId id, Stream stream);

  Backend& backend_;
  Heap& heap_;
  WorkspaceLimit limit_;
  bool has_default_limit_;
  mutable std::mutex mutex_;
  std::condition_variable returned_;
  std::list<Slot> slots_;
  std::list<Graph> graphs_;
  /// Changed under the lock, and read without it.
  std::atomic<std::size_t> held_ = 0;
  std::atomic<std::size_t> peak_ = 0;
  std::uint64_t leases_ = 0;
  /// Asking the device costs far more than a launch, so a refusal stands for a while.
  std::size_t refused_bytes_ = 0;
  std::uint64_t refused_until_ = 0;
};

}  // namespace faltung
