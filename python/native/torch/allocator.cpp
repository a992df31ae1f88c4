#include "allocator.hpp"

#include <algorithm>
#include <mutex>

#include "../callbacks.hpp"
#include "libtorch.hpp"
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
    Block block{{{DType::f16, std::int64_t(room / 2 + room % 2), 1}, device}};
    block.address = block.memory.address();
    void* const address = std::align(alignment, bytes, block.address, room);
    if (address == nullptr) return nullptr;
    block.is_for_other_stream =
        is_on_gpu && stream.handle != exchange_.current_stream(device).handle;
    if (block.is_for_other_stream) synchronize(device);
    const std::scoped_lock lock(state_mutex);
    blocks_.push_back(std::move(block));
    return address;
  }

  void release(void* address, Device device) {
    std::unique_lock lock(state_mutex);
    std::swap(*std::ranges::find(blocks_, address, &Block::address), blocks_.back());
    const Block block = std::move(blocks_.back());
    blocks_.pop_back();
    lock.unlock();
    if (block.is_for_other_stream) synchronize(device);
  }

 private:
  static constexpr std::size_t alignment = 256;

  // A freed block serves only the stream that it was made for. So those that tuning uses on its own
  // stream are made for the model's too, and change hands while the GPU is idle.
  struct Block {
    libtorch::Tensor memory;
    void* address = nullptr;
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
  /// Few are held at a time.
  std::vector<Block> blocks_;
};

}  // namespace

Allocator allocator_of(const Exchange& exchange) {
  libtorch::open();
  const auto blocks = std::make_shared<Blocks>(exchange);
  return {.allocate = std::bind_front(&Blocks::allocate, blocks),
          .release = std::bind_front(&Blocks::release, blocks),
          // The CPU's allocator caches nothing, so each run would fault its pages in again.
          .is_stream_ordered = [](Device device) { return device != Device::cpu(); },
          .cached_bytes = bytes_in_cache};
}

}  // namespace faltung::python
