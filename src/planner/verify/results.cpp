#include "planner/verify/results.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "problem/element.hpp"
#include "problem/layout.hpp"
#include "runtime/host_memory.hpp"

namespace faltung {
namespace {

template <class Element>
ComputeType<Element> element_at(const void* memory, std::int64_t offset) {
  Element element;
  std::memcpy(&element, static_cast<const std::byte*>(memory) + offset * sizeof element,
              sizeof element);
  return element;
}

}  // namespace

Results::Results(Backend& backend, const TestTensor& tensor)
    : backend_(backend),
      tensor_(tensor),
      begin_(tensor.origin + reach_of(tensor.desc).begin),
      end_(tensor.origin + reach_of(tensor.desc).end),
      has_gaps_(end_ - begin_ != tensor.desc.element_count()),
      inspector_(has_gaps_ ? nullptr : backend.inspector()) {
  if (inspector_ != nullptr) return;
  expect_room_on_host(tensor.memory.size());
  copy_.resize(tensor.memory.size());
  backend.copy(copy_.data(), tensor.memory.data(), copy_.size(), backend.own_stream());
}

std::vector<double> Results::at(std::vector<std::int64_t> offsets) const {
  static_assert(std::endian::native == std::endian::little);
  if (inspector_ != nullptr) inspector_->gather(tensor_.memory.data(), tensor_.desc.dtype, offsets);
  std::vector<double> values(offsets.size());
  visit_element(tensor_.desc.dtype, [&]<class Element>(Element) {
    std::ranges::transform(offsets, values.begin(), [&](std::int64_t word) {
      return inspector_ != nullptr ? element_at<Element>(&word, 0)
                                   : element_at<Element>(copy_.data(), word);
    });
  });
  return values;
}

std::vector<double> Results::at(const std::vector<Spot>& spots) const {
  std::vector<std::int64_t> offsets(spots.size());
  std::ranges::transform(spots, offsets.begin(),
                         [&](const Spot& spot) { return tensor_.offset_of(spot.index); });
  return at(std::move(offsets));
}

std::int64_t Results::count_nans() const {
  const DType dtype = tensor_.desc.dtype;
  if (inspector_ != nullptr) {
    return inspector_->count_nans(tensor_.memory.data() + begin_ * size_of(dtype), dtype,
                                  end_ - begin_);
  }
  std::int64_t nans = 0;
  visit_element(dtype, [&]<class Element>(Element) {
    const auto count = [&](std::int64_t at) {
      nans += std::isnan(element_at<Element>(copy_.data(), at)) ? 1 : 0;
    };
    if (has_gaps_) return for_each_offset(tensor_.desc, tensor_.origin, count);
    for (std::int64_t at = begin_; at < end_; ++at) count(at);
  });
  return nans;
}

bool Results::is_all_else_intact() const {
  const std::size_t size = size_of(tensor_.desc.dtype);
  if (has_gaps_) {
    std::vector<std::byte> restored = copy_;
    const std::vector<std::byte>& pattern = tensor_.pattern.bytes();
    for_each_offset(tensor_.desc, tensor_.origin, [&](std::int64_t at) {
      std::memcpy(&restored[at * size], &pattern[at * size % pattern.size()], size);
    });
    return holds_pattern(restored, 0);
  }
  const auto is_intact = [&](std::size_t first, std::size_t end) {
    std::vector<std::byte> margin(end - first);
    backend_.copy(margin.data(), tensor_.memory.data() + first, margin.size(),
                  backend_.own_stream());
    return holds_pattern(margin, first);
  };
  return is_intact(0, begin_ * size) && is_intact(end_ * size, tensor_.memory.size());
}

// `first` is the place of the bytes in the tensor's memory.
bool Results::holds_pattern(std::span<const std::byte> bytes, std::size_t first) const {
  const std::span pattern(tensor_.pattern.bytes());
  for (std::size_t phase = first % pattern.size(); !bytes.empty(); phase = 0) {
    const std::size_t count = std::min(bytes.size(), pattern.size() - phase);
    if (!std::ranges::equal(bytes.first(count), pattern.subspan(phase, count))) return false;
    bytes = bytes.subspan(count);
  }
  return true;
}

}  // namespace faltung
