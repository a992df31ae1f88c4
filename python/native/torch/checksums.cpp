#include "checksums.hpp"

#include <atomic>
#include <cstring>

#include "libtorch.hpp"

namespace faltung::python {
namespace {

// The threads share the bytes of all tensors in units of this size.
constexpr std::size_t unit_bytes = 64;
constexpr std::int64_t least_units_per_thread = 1024;
constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15U;

struct MemorySpan {
  const std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::int64_t first_unit = 0;
};

// Both halves of the whole product, so that every bit of either factor counts.
std::uint64_t scramble(std::uint64_t first, std::uint64_t second) {
  __extension__ using Wide = unsigned __int128;
  const Wide product = Wide{first} * second;
  return static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64U);
}

// The terms depend on their place, and are added. So the threads' shares make no difference.
std::uint64_t sum_unit(const std::byte* data, std::uint64_t number) {
  const std::uint64_t place = (number + 1) * golden_ratio;
  std::uint64_t sum = 0;
#pragma GCC unroll 4
  for (std::size_t at = 0; at < unit_bytes; at += 2 * sizeof(std::uint64_t)) {
    std::array<std::uint64_t, 2> words{};
    std::memcpy(words.data(), data + at, sizeof(words));
    sum += scramble(words[0] ^ place, words[1] ^ ((2 * at + 3) * golden_ratio));
  }
  return sum;
}

std::uint64_t sum_units(const MemorySpan& span, std::size_t begin, std::size_t end) {
  // The hardware's own prefetch stops at the end of each page.
  constexpr std::size_t units_ahead = 32;
  const std::size_t whole = span.bytes / unit_bytes;
  std::uint64_t sum = 0;
  for (std::size_t unit = begin; unit < std::min(end, whole); ++unit) {
    __builtin_prefetch(span.data + std::min(unit + units_ahead, whole) * unit_bytes);
    sum += sum_unit(span.data + unit * unit_bytes, unit);
  }
  if (const std::size_t rest = span.bytes % unit_bytes; rest > 0 && begin <= whole && whole < end) {
    std::array<std::byte, unit_bytes> last{};
    std::memcpy(last.data(), span.data + whole * unit_bytes, rest);
    sum += sum_unit(last.data(), whole);
  }
  return sum;
}

}  // namespace

nb::bytes checksums(const Exchange& exchange, const nb::list& tensors, nb::handle constant) {
  std::vector<MemorySpan> spans;
  std::vector<std::uint64_t> sums;
  std::int64_t units = 0;
  for (const nb::handle tensor : tensors) {
    if (tensor.is_none()) {
      spans.push_back({nullptr, 0, units});
      sums.push_back(0);
      continue;
    }
    const DLTensor one = exchange.describe(tensor);
    std::uint64_t sum = one.dtype.bits;
    std::int64_t last = 0;
    for (int axis = 0; axis < one.ndim; ++axis) {
      sum =
          scramble(scramble(sum ^ one.shape[axis], golden_ratio) ^ one.strides[axis], golden_ratio);
      last += (one.shape[axis] - 1) * one.strides[axis];
    }
    const bool is_empty = std::ranges::count(one.shape, one.shape + one.ndim, 0) > 0;
    const bool is_constant = !constant.is_none() && nb::isinstance(tensor, constant);
    if (is_constant) sum += std::bit_cast<std::uintptr_t>(one.data) + one.byte_offset;
    const std::size_t bytes = is_empty || is_constant ? 0 : (last + 1) * (one.dtype.bits / 8);
    spans.push_back({static_cast<const std::byte*>(one.data) + one.byte_offset, bytes, units});
    sums.push_back(sum);
    units += static_cast<std::int64_t>((bytes + unit_bytes - 1) / unit_bytes);
  }
  without_gil([&] {
    libtorch::parallel_for(
        units, least_units_per_thread, [&](std::int64_t begin, std::int64_t end) {
          for (std::size_t at = 0; at < spans.size() && spans[at].first_unit < end; ++at) {
            const std::int64_t first = spans[at].first_unit;
            const std::uint64_t part =
                sum_units(spans[at], std::max<std::int64_t>(begin - first, 0), end - first);
            if (part != 0) std::atomic_ref(sums[at]) += part;
          }
        });
  });
  return nb::bytes(sums.data(), sums.size() * sizeof(std::uint64_t));
}

}  // namespace faltung::python
