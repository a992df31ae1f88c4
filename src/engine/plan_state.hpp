// What a Plan holds. It is made for some number of threads, and again once its caller has more.
#pragma once

#include <memory>
#include <mutex>

#include "engine/device_state.hpp"
#include "engine/own_filter.hpp"

namespace faltung {

struct Plan::State {
  /// Of one number of threads.
  struct Running {
    int threads = 0;
    ChoicePtr choice = {};
  };
  struct Widest {
    std::mutex mutex;
    Running running;
  };

  /// With its own filter if it has one, and for as many threads as the caller has now.
  ChoicePtr running(DeviceState& serving) const;

  std::shared_ptr<DeviceState> device;
  Problem problem;
  ChoicePtr choice;
  int threads = device->backend->threads();
  /// What runs, if the plan has a filter of its own. Benchmarks and checks bring theirs.
  ChoicePtr with_own_filter = {};
  /// To prepare that again. Null if the machine has no more threads to give.
  std::shared_ptr<const FilterCopy> plain_filter = {};
  std::unique_ptr<PerProcess<Widest>> widest = std::make_unique<PerProcess<Widest>>();
};

}  // namespace faltung
