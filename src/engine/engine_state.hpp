// The devices of one engine, each opened on first use.
#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "engine/device_state.hpp"

namespace faltung {

struct Engine::State {
  std::shared_ptr<DeviceState> open(Device device);

  std::mutex mutex;
  std::vector<std::pair<Device, std::shared_ptr<DeviceState>>> devices;
};

}  // namespace faltung
