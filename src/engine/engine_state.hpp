// The devices of one engine, each opened on first use.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "engine/device_state.hpp"

namespace faltung {

struct Engine::State {
  struct Devices {
    std::shared_ptr<EngineContext> engine_context;
    std::mutex mutex = {};
    /// Only grows, and never moves its elements.
    std::deque<std::shared_ptr<DeviceState>> list = {};
  };

  explicit State(const Settings& given) : settings(complete(given)) {}

  Devices& devices();
  const std::shared_ptr<DeviceState>& open(Device device);
  std::vector<std::shared_ptr<DeviceState>> opened();

  const Settings settings;
  PerProcess<Devices> own_devices;
};

}  // namespace faltung
