#include "npy.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <limits>

#include "faltung/error.hpp"
#include "files.hpp"

namespace faltung::cli {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view magic = "\x93NUMPY";
// By DType.
constexpr std::array<std::string_view, 4> type_codes{"f8", "f4", "f2", "V2"};

std::string_view skip(std::string_view text, std::string_view characters) {
  return text.substr(std::min(text.size(), text.find_first_not_of(characters)));
}

// The header is a Python dictionary; this returns the text from a key's value on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const std::size_t at = header.find(key);
  if (at == std::string_view::npos) {
    throw InvalidArgument(fmt::format("the header has no {}, expected that of a .npy file", key));
  }
  return skip(header.substr(at + key.size()), "'\": ");
}

DType parse_type(std::string_view descr) {
  descr = descr.substr(0, std::min<std::size_t>(descr.find_first_of("'\""), 20));
  const auto* const code = std::ranges::find(type_codes, skip(descr, "<>|="));
  if (code == type_codes.end()) {
    throw InvalidArgument(fmt::format(
        "the type is '{}', expected float64, float32, float16 or a two-byte bfloat16", descr));
  }
  return static_cast<DType>(code - type_codes.begin());
}

Dims parse_shape(std::string_view text) {
  Dims shape;
  for (text = skip(text, "( "); !text.starts_with(')'); text = skip(text, ", L")) {
    std::int64_t size = 0;
    const char* const first = text.data();
    const auto [stop, error] = std::from_chars(first, first + text.size(), size);
    if (error != std::errc() || size < 0) {
      throw InvalidArgument("the header's shape is damaged, expected a tuple of sizes");
    }
    shape.push_back(size);
    text.remove_prefix(stop - first);
  }
  return shape;
}

std::string fortran_to_c_order(const Array& array) {
  const std::size_t size = size_of(array.dtype);
  const Dims strides = TensorDesc::packed(array.dtype, array.shape).strides;
  std::string ordered(array.bytes.size(), '\0');
  for (std::size_t from = 0; from < array.bytes.size() / size; ++from) {
    std::size_t to = 0;
    std::size_t rest = from;
    for (int axis = 0; axis < array.shape.size(); ++axis) {
      to += rest % array.shape[axis] * strides[axis];
      rest /= array.shape[axis];
    }
    std::memcpy(&ordered[to * size], &array.bytes[from * size], size);
  }
  return ordered;
}

std::string encode_header(DType dtype, const Dims& shape) {
  constexpr std::size_t prefix = 10;
  std::string header = fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({},), }}",
                                   type_codes[static_cast<std::size_t>(dtype)],
                                   fmt::join(shape.begin(), shape.end(), ", "));
  header.append(63 - (prefix + header.size()) % 64, ' ').push_back('\n');
  return std::string(magic) + '\1' + '\0' + static_cast<char>(header.size() % 256) +
         static_cast<char>(header.size() / 256) + header;
}

std::string read_header(std::FILE* file) {
  const std::string start = read_up_to(file, magic.size() + 2);
  if (!start.starts_with(magic) || start.size() < magic.size() + 2) {
    throw InvalidArgument("it does not start like a .npy file, expected one from numpy.save");
  }
  const int version = static_cast<unsigned char>(start[magic.size()]);
  if (version < 1 || version > 3) {
    throw InvalidArgument(fmt::format("the .npy version is {}, expected 1 to 3", version));
  }
  const std::string length_bytes = read_up_to(file, version == 1 ? 2 : 4);
  std::uint32_t length = 0;
  std::memcpy(&length, length_bytes.data(), length_bytes.size());
  constexpr std::uint32_t most = 1U << 20U;
  if (length > most)
    throw InvalidArgument(
        fmt::format("its header has {} bytes, expected at most {}", length, most));
  std::string header = read_up_to(file, length);
  if (header.size() < length) {
    throw InvalidArgument(
        fmt::format("it ends after {} bytes of its header, expected {}", header.size(), length));
  }
  return header;
}

void read_values(std::FILE* file, Array& array) {
  const std::size_t size = size_of(array.dtype);
  const auto count =
      static_cast<std::size_t>(TensorDesc::packed(array.dtype, array.shape).element_count());
  const std::size_t wanted = std::min(count, std::numeric_limits<std::size_t>::max() / size) * size;
  array.bytes = read_up_to(file, wanted);
  const bool goes_on = !read_up_to(file, 1).empty();
  if (!goes_on && array.bytes.size() == wanted) return;
  throw InvalidArgument(
      fmt::format("it holds {}{} bytes of data, expected {} values of {} for shape {}",
                  goes_on ? "more than " : "", array.bytes.size(), count, to_string(array.dtype),
                  to_string(array.shape)));
}

}  // namespace

Array read_npy(std::FILE* file) {
  const std::string header = read_header(file);
  const std::string_view descr = value_of(header, "descr");
  const bool is_fortran = value_of(header, "fortran_order").starts_with("True");
  Array array{parse_type(descr), parse_shape(value_of(header, "shape")), {}};
  read_values(file, array);
  if (descr.starts_with('>')) {
    const std::size_t size = size_of(array.dtype);
    for (std::size_t at = 0; at < array.bytes.size(); at += size) {
      std::reverse(array.bytes.data() + at, array.bytes.data() + at + size);
    }
  }
  if (is_fortran) array.bytes = fortran_to_c_order(array);
  return array;
}

Array read_npy(const std::string& path) {
  const FilePtr file = open_input(path);
  try {
    return read_npy(file.get());
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("{}: {}", path, error.what()));
  }
}

void write_npy(const std::string& path, DType dtype, const Dims& shape, std::string_view bytes) {
  write_file(path, {encode_header(dtype, shape), bytes});
}

}  // namespace faltung::cli
