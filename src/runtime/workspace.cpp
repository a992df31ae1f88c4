#include "runtime/workspace.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

namespace faltung {
namespace {

// No stream has these identities. Their buffers serve one lease each.
constexpr std::uintptr_t borrowers_queue = std::numeric_limits<std::uintptr_t>::max();
constexpr std::uintptr_t single_runs_queue = borrowers_queue - 1;
// The default budget takes this much even from the reserve. It holds most packed filters.
constexpr std::size_t least_default_bytes = std::size_t{32} << 20U;

bool fits(std::size_t held, std::size_t more, std::size_t budget) {
  return more <= budget && held <= budget - more;
}

}  // namespace

std::size_t Workspace::budget(Claim claim) const {
  const std::scoped_lock lock(mutex_);
  return budget_locked(claim);
}

std::optional<Workspace::Lease> Workspace::lease(Stream stream, std::size_t bytes, Claim claim) {
  if (!heap_.is_stream_ordered())
    return acquire(heap_, backend_.queue_identity(stream), stream, bytes, claim, {});
  if (bytes == 0) return Lease();
  const std::scoped_lock lock(mutex_);
  return lease_for_single_run(stream, bytes, claim);
}

Workspace::Lease Workspace::borrow(Heap& heap, std::size_t bytes, std::size_t budget) {
  std::optional<Lease> lease =
      acquire(heap, borrowers_queue, backend_.own_stream(), bytes, Claim::firm, budget);
  if (!lease) {
    throw OutOfMemory(fmt::format("there is no room for {} bytes of workspace, with a budget of {}",
                                  bytes, budget));
  }
  return std::move(*lease);
}

std::optional<Workspace::Lease> Workspace::lease_for_graph(GraphId id, Stream stream,
                                                           std::size_t bytes, Claim claim,
                                                           std::shared_ptr<const void> plan) {
  const std::scoped_lock lock(mutex_);
  Graph& graph = graph_for(id, stream);
  graph.plans.insert(std::move(plan));
  if (bytes == 0) return Lease();
  if (heap_.is_stream_ordered()) return lease_for_single_run(stream, bytes, claim);
  const std::uintptr_t queue = backend_.queue_identity(stream);
  if (Slot* slot = find_idle(graph.slots, queue, bytes)) return take(*slot);
  // Outgrown buffers must stay, so doubling keeps their sum within a few times the largest need.
  const std::size_t doubled = graph.slots.empty() ? 0 : 2 * graph.slots.back().memory.size();
  const std::size_t budget = budget_locked(claim);
  for (const std::size_t size : {std::max(bytes, doubled), bytes}) {
    if (!fits(held_, size, budget)) continue;
    if (Slot* slot = allocate(heap_, graph.slots, queue, stream, size)) return take(*slot);
  }
  return std::nullopt;
}

void Workspace::trim() {
  const std::scoped_lock lock(mutex_);
  free_dead_graphs();
  free_slots([](const Slot&) { return true; });
  refused_until_ = 0;
}

bool Workspace::serves_graphs() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(graphs_, [](const Graph& graph) { return !graph.life.expired(); });
}

std::size_t Workspace::budget_locked(Claim claim) const {
  if (limit_.bytes) return *limit_.bytes;
  const MemoryStatus status = backend_.memory_status();
  const bool is_repeatable = claim == Claim::repeatable;
  const std::size_t free = is_repeatable ? status.total : status.free + held_;
  // The reserve is for what else needs the device's own memory, and so takes nothing from a cache.
  const std::size_t cached = is_repeatable ? 0 : heap_.cached_bytes();
  const auto share_of = [&](std::size_t bytes) {
    return static_cast<std::size_t>(limit_.share_of_free * static_cast<double>(bytes + cached));
  };
  const std::size_t least = has_default_limit_ ? std::min(least_default_bytes, share_of(free)) : 0;
  return std::max(least, share_of(free - std::min(free, limit_.reserve_bytes)));
}

Workspace::Slot* Workspace::find_idle(std::list<Slot>& slots, std::uintptr_t queue,
                                      std::size_t bytes) {
  for (Slot& slot : slots) {
    if (slot.queue == queue && !slot.taken && slot.memory.size() >= bytes) return &slot;
  }
  return nullptr;
}

Workspace::Lease Workspace::take(Slot& slot) {
  slot.taken = true;
  slot.last_lease = leases_;
  Lease lease;
  lease.slot_ = {&slot, GiveBack{this}};
  return lease;
}

void Workspace::give_back(Slot& slot) {
  const std::scoped_lock lock(mutex_);
  slot.taken = false;
  const std::uintptr_t queue = slot.queue;
  if (queue == borrowers_queue) refused_until_ = 0;
  if (queue == borrowers_queue || queue == single_runs_queue)
    free_slots([&](const Slot& idle) { return idle.queue == queue; });
  returned_.notify_all();
}

bool Workspace::was_refused(std::size_t bytes, Claim claim) const {
  return claim == Claim::modest && leases_ < refused_until_ && bytes >= refused_bytes_;
}

void Workspace::refuse(std::size_t bytes, Claim claim) {
  if (claim != Claim::modest) return;
  refused_bytes_ = bytes;
  refused_until_ = leases_ + patience;
}

// The choice was made under the budget, and measuring it again would cost more than the launch.
std::optional<Workspace::Lease> Workspace::lease_for_single_run(Stream stream, std::size_t bytes,
                                                                Claim claim) {
  ++leases_;
  if (was_refused(bytes, claim) || bytes > limit_.bytes.value_or(bytes)) return std::nullopt;
  if (Slot* slot = allocate(heap_, slots_, single_runs_queue, stream, bytes)) return take(*slot);
  refuse(bytes, claim);
  return std::nullopt;
}

std::optional<Workspace::Lease> Workspace::acquire(Heap& heap, std::uintptr_t queue, Stream stream,
                                                   std::size_t bytes, Claim claim,
                                                   std::optional<std::size_t> known_budget) {
  if (bytes == 0) return Lease();
  std::unique_lock lock(mutex_);
  ++leases_;
  while (true) {
    if (Slot* slot = find_idle(slots_, queue, bytes)) return take(*slot);
    const bool may_ask = !was_refused(bytes, claim);
    if (may_ask && !known_budget) known_budget = budget_locked(claim);
    const std::size_t budget = known_budget.value_or(0);
    if (may_ask && make_room(queue, bytes, budget, claim)) {
      if (Slot* slot = allocate(heap, slots_, queue, stream, bytes)) return take(*slot);
      // The budget has room but the device has none, unless other streams give theirs up.
      const std::size_t before = held_;
      if (claim != Claim::modest) free_slots([](const Slot&) { return true; });
      if (held_ < before) continue;
    }
    const bool is_worth_waiting = std::ranges::any_of(slots_, [&](const Slot& slot) {
      const bool would_serve = slot.queue == queue && slot.memory.size() >= bytes;
      const bool would_give_way = slot.queue == queue || claim != Claim::modest;
      return slot.taken && (would_serve || (would_give_way && bytes <= budget));
    });
    if (is_worth_waiting) {
      returned_.wait(lock);
      continue;
    }
    if (may_ask) refuse(bytes, claim);
    return std::nullopt;
  }
}

// Frees nothing unless that makes enough room. The stream's old buffer always goes first, so that
// it never counts together with the new one.
bool Workspace::make_room(std::uintptr_t queue, std::size_t bytes, std::size_t budget,
                          Claim claim) {
  free_dead_graphs();
  const auto may_go = [&](const Slot& slot) {
    return slot.queue == queue || claim != Claim::modest || leases_ - slot.last_lease > patience;
  };
  std::size_t staying = held_;
  for (const Slot& slot : slots_) staying -= !slot.taken && may_go(slot) ? slot.memory.size() : 0;
  if (!fits(staying, bytes, budget)) return false;
  free_slots([&](const Slot& slot) { return slot.queue == queue; });
  free_slots([&](const Slot& slot) { return may_go(slot) && !fits(held_, bytes, budget); });
  return true;
}

Workspace::Slot* Workspace::allocate(Heap& heap, std::list<Slot>& slots, std::uintptr_t queue,
                                     Stream stream, std::size_t bytes) {
  try {
    slots.push_back({queue, Memory(heap, bytes, stream)});
  } catch (const OutOfMemory&) {
    return nullptr;
  }
  held_ += bytes;
  peak_ = std::max(peak_.load(), held_.load());
  return &slots.back();
}

template <class Predicate>
void Workspace::free_slots(const Predicate& should_go) {
  std::erase_if(slots_, [&](const Slot& slot) {
    const bool goes = !slot.taken && should_go(slot);
    if (goes) held_ -= slot.memory.size();
    return goes;
  });
}

void Workspace::free_dead_graphs() {
  std::erase_if(graphs_, [&](const Graph& graph) {
    if (!graph.life.expired() || std::ranges::any_of(graph.slots, &Slot::taken)) return false;
    for (const Slot& slot : graph.slots) held_ -= slot.memory.size();
    return true;
  });
}

// A new graph inherits the buffers of a dead one, since a capture cannot free them.
Workspace::Graph& Workspace::graph_for(GraphId id, Stream stream) {
  const auto known = std::ranges::find(graphs_, id, &Graph::id);
  if (known != graphs_.end()) return *known;
  std::weak_ptr<void> life = backend_.watch_capture(stream);
  const auto dead =
      std::ranges::find_if(graphs_, [](const Graph& graph) { return graph.life.expired(); });
  Graph& graph = dead == graphs_.end() ? graphs_.emplace_back() : *dead;
  graph.id = id;
  graph.life = std::move(life);
  for (Slot& slot : graph.slots) slot.queue = backend_.queue_identity(stream);
  return graph;
}

}  // namespace faltung
