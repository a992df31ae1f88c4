// A map of bounded size that drops the entry unused longest. It has no lock of its own.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <unordered_map>
#include <utility>

namespace faltung {

template <class Key, class Value, class Hash = std::hash<Key>>
class Lru {
 public:
  explicit Lru(std::size_t capacity) : capacity_(capacity) {}

  /// Allocates nothing. With a transparent hash, anything that compares with a key serves as one.
  template <class Lookup = Key>
  Value* find(const Lookup& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    by_use_.splice(by_use_.begin(), by_use_, found->second.place);
    return &found->second.value;
  }

  /// Makes an empty value for a new key.
  Value& operator[](const Key& key) {
    if (Value* known = find(key)) return *known;
    if (entries_.size() >= capacity_ && !entries_.empty()) {
      entries_.erase(entries_.find(*by_use_.back()));
      by_use_.pop_back();
    }
    // Made aside, so that a failed allocation leaves the map and the list in step.
    std::list<const Key*> place(1);
    auto& [stored_key, entry] = *entries_.emplace(key, Entry{{}, place.begin()}).first;
    place.front() = &stored_key;
    by_use_.splice(by_use_.begin(), place);
    return entry.value;
  }

  /// From the one that was used last.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const Key* key : by_use_) visit(*key, entries_.find(*key)->second.value);
  }

  void clear() {
    by_use_.clear();
    entries_.clear();
  }

 private:
  struct Entry {
    Value value;
    typename std::list<const Key*>::iterator place;
  };

  std::size_t capacity_;
  std::list<const Key*> by_use_;
  std::unordered_map<Key, Entry, Hash, std::equal_to<>> entries_;
};

}  // namespace faltung
