// The devices of one engine, each opened on first use.
#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "engine/device_state.hpp"

namespace faltung {

struct Engine::State {
  explicit State(const Settings& settings) : commons(std::make_shared<Commons>(settings)) {}

  std::shared_ptr<DeviceState> open(Device device);
  std::vector<std::shared_ptr<DeviceState>> opened();

  std::shared_ptr<Commons> commons;
  std::mutex mutex;
  std::vector<std::shared_ptr<DeviceState>> devices;
};

}  // namespace faltung
