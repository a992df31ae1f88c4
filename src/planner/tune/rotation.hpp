// Copies of the test tensors that take turns, so that a timed run finds its data in memory and not
// in the device's cache. On cached data, engines that read a tensor twice look too good.
#pragma once

#include <vector>

#include "planner/verify/test_tensors.hpp"

namespace faltung {

class Rotation {
 public:
  /// It starts with the test tensors alone.
  Rotation(Backend& backend, Heap& heap, const TestTensors& test_tensors)
      : backend_(backend),
        heap_(heap),
        test_tensors_(test_tensors),
        sets_{test_tensors.tensors()} {}

  /// Adds copies until the sets would fill the cache three times. Throws OutOfMemory, and keeps
  /// those that it has made.
  void outgrow_cache(std::size_t most_sets);

  std::size_t size() const { return sets_.size(); }
  const Tensors& next() { return sets_[turn_++ % sets_.size()]; }

 private:
  Backend& backend_;
  Heap& heap_;
  const TestTensors& test_tensors_;
  std::vector<Memory> copies_;
  std::vector<Tensors> sets_;
  std::size_t turn_ = 0;
};

}  // namespace faltung
