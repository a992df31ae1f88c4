#include "support/host_tensor.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "problem/checked.hpp"
#include "problem/element.hpp"
#include "problem/layout.hpp"

namespace faltung::test {
namespace {

// All ones is a NaN in each of the four types.
constexpr std::byte poison{0xff};
constexpr std::size_t margin = 256;

std::shared_ptr<std::byte> map_beside_guard(std::size_t size, GuardedTensor::Edge edge) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t usable = round_up(size, page);
  const std::size_t total = usable + 2 * page;
  void* mapping = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw OutOfMemory("cannot map a guarded buffer");
  std::byte* first = static_cast<std::byte*>(mapping) + page;
  mprotect(first, usable, PROT_READ | PROT_WRITE);
  return {edge == GuardedTensor::Edge::start ? first : first + usable - size,
          [=](std::byte*) { munmap(mapping, total); }};
}

}  // namespace

double round_to(DType dtype, double value) {
  return visit_element(dtype,
                       [&]<class Element>(Element) -> double { return narrow_to<Element>(value); });
}

GuardedTensor::GuardedTensor(Backend& backend, const TensorDesc& desc, const Values& values,
                             Edge edge)
    : backend_(backend), desc_(desc) {
  const std::size_t element = size_of(desc.dtype);
  const Reach reach = reach_of(desc);
  const bool on_host = backend.device() == Device::cpu();
  origin_ = round_up<std::size_t>(-reach.begin * element, 16) + (edge == Edge::end ? margin : 0) +
            desc.alignment % TensorDesc::full_alignment;
  size_ = origin_ + reach.end * element + (edge == Edge::start ? margin : 0);
  if (on_host) {
    size_ = round_up<std::size_t>(size_, 16);
    memory_ = map_beside_guard(size_, edge);
  } else {
    memory_.reset(static_cast<std::byte*>(backend.allocate(size_, {})),
                  [&backend](std::byte* memory) { backend.release(memory); });
  }
  std::vector<std::byte> bytes(size_, poison);
  if (!values.empty()) {
    visit_element(desc.dtype, [&]<class Element>(Element) {
      for_each_address([&](std::size_t number, std::size_t at) {
        const auto stored = narrow_to<Element>(values.at(number));
        std::memcpy(&bytes[at], &stored, sizeof stored);
      });
    });
  }
  backend.copy(memory_.get(), bytes.data(), size_, {});
}

Values GuardedTensor::values() const {
  const std::vector<std::byte> bytes = download();
  Values values(desc_.element_count());
  visit_element(desc_.dtype, [&]<class Element>(Element element) {
    for_each_address([&](std::size_t number, std::size_t at) {
      std::memcpy(&element, &bytes[at], sizeof element);
      values[number] = element;
    });
  });
  return values;
}

bool GuardedTensor::untouched_outside() const {
  std::vector<std::byte> bytes = download();
  for_each_address(
      [&](std::size_t, std::size_t at) { std::fill_n(&bytes[at], size_of(desc_.dtype), poison); });
  return std::ranges::count(bytes, poison) == std::ssize(bytes);
}

std::vector<std::byte> GuardedTensor::download() const {
  std::vector<std::byte> bytes(size_);
  backend_.copy(bytes.data(), memory_.get(), size_, {});
  return bytes;
}

void GuardedTensor::for_each_address(
    const std::function<void(std::size_t, std::size_t)>& visit) const {
  const std::int64_t count = desc_.element_count();
  for (std::int64_t number = 0; number < count; ++number) {
    std::int64_t offset = 0;
    std::int64_t rest = number;
    for (int axis = desc_.shape.size() - 1; axis >= 0; --axis) {
      offset += rest % desc_.shape[axis] * desc_.strides[axis];
      rest /= desc_.shape[axis];
    }
    visit(number, origin_ + offset * size_of(desc_.dtype));
  }
}

}  // namespace faltung::test
