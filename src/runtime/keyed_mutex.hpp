// A lock for each of any number of names.
#pragma once

#include <condition_variable>
#include <mutex>
#include <set>
#include <string>
#include <utility>

namespace faltung {

class KeyedMutex {
 public:
  class Lock {
   public:
    Lock(KeyedMutex& owner, std::string key) : owner_(owner) {
      std::unique_lock lock(owner_.mutex_);
      owner_.released_.wait(lock, [&] { return !owner_.held_.contains(key); });
      key_ = owner_.held_.insert(std::move(key)).first;
    }
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() {
      const std::scoped_lock lock(owner_.mutex_);
      owner_.held_.erase(key_);
      owner_.released_.notify_all();
    }

   private:
    KeyedMutex& owner_;
    std::set<std::string>::iterator key_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  std::set<std::string> held_;
};

}  // namespace faltung
