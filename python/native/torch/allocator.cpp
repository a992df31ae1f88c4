#include "allocator.hpp"

#include <mutex>
#include <unordered_map>

#include "../callbacks.hpp"
#include "state_lock.hpp"

namespace faltung::python {
namespace {

std::size_t bytes_in_cache(Device device) {
  std::size_t bytes = 0;
  if (device == Device::cpu()) return bytes;
  // Not torch.cuda's functions, whose Python code could swallow what a signal handler raises.
  call_python("Faltung's allocator", [&] {
    if (!nb::cast<bool>(nb::module_::import_("torch.cuda").attr("_initialized"))) return;
    const nb::object totals =
        nb::module_::import_("torch._C").attr("_cuda_memoryStats")(device.index);
    const auto read = [&](const char* name) {
      return nb::cast<std::size_t>(totals[name]["all"]["current"]);
    };
    bytes = read("reserved_bytes") - read("allocated_bytes");
  });
  return bytes;
}

class Blocks {
 public:
  explicit Blocks(const Exchange& exchange) : exchange_(exchange) {}

  void* allocate(std::size_t bytes, Device device, Stream stream) {
    const bool is_on_gpu = device != Device::cpu();
    std::size_t room = is_on_gpu ? bytes : bytes + alignment;
    Block block{exchange_.allocate(room, device)};
    void* address = block.memory.get();
    if (address == nullptr || std::align(alignment, bytes, address, room) == nullptr)
      return nullptr;
    block.is_for_other_stream =
        is_on_gpu && stream.handle != exchange_.current_stream(device).handle;
    if (block.is_for_other_stream) synchronize(device);
    const std::scoped_lock lock(state_mutex);
    blocks_.emplace(address, std::move(block));
    return address;
  }

  void release(void* address, Device device) {
    std::unique_lock lock(state_mutex);
    const auto entry = blocks_.extract(address);
    lock.unlock();
    if (entry.mapped().is_for_other_stream) synchronize(device);
  }

 private:
  static constexpr std::size_t alignment = 256;

  // A freed block serves only the stream that it was made for. So those that tuning uses on its own
  // stream are made for the model's too, and change hands while the GPU is idle.
  struct Block {
    std::shared_ptr<void> memory;
    bool is_for_other_stream = false;
  };

  static void synchronize(Device device) {
    // PyTorch waits for nothing before it has started. The wait is apart, and is no Python code, so
    // that Ctrl-C cannot skip it.
    call_python("Faltung's allocator", [] { nb::module_::import_("torch.cuda").attr("init")(); });
    call_python("Faltung's allocator", [&] {
      nb::module_::import_("torch._C").attr("_accelerator_synchronizeDevice")(device.index);
    });
  }

  Exchange exchange_;
  std::unordered_map<void*, Block> blocks_;
};

}  // namespace

Allocator allocator_of(const Exchange& exchange) {
  const auto blocks = std::make_shared<Blocks>(exchange);
  return {.allocate = std::bind_front(&Blocks::allocate, blocks),
          .release = std::bind_front(&Blocks::release, blocks),
          // The CPU's allocator caches nothing, so each run would fault its pages in again.
          .is_stream_ordered = [](Device device) { return device != Device::cpu(); },
          .cached_bytes = bytes_in_cache};
}

}  // namespace faltung::python
