#include "npy.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "faltung/error.hpp"
#include "jobs.hpp"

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

std::string encode_header(const Array& array) {
  constexpr std::size_t prefix = 10;
  std::string header = fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({},), }}",
                                   type_codes[static_cast<std::size_t>(array.dtype)],
                                   fmt::join(array.shape.begin(), array.shape.end(), ", "));
  header.append(63 - (prefix + header.size()) % 64, ' ').push_back('\n');
  return std::string(magic) + '\1' + '\0' + static_cast<char>(header.size() % 256) +
         static_cast<char>(header.size() / 256) + header;
}

}  // namespace

Array decode_npy(std::string_view file) {
  if (!file.starts_with(magic) || file.size() < 12) {
    throw InvalidArgument("it does not start like a .npy file, expected one from numpy.save");
  }
  const int version = static_cast<unsigned char>(file[magic.size()]);
  if (version < 1 || version > 3) {
    throw InvalidArgument(fmt::format("the .npy version is {}, expected 1 to 3", version));
  }
  const std::size_t length_bytes = version == 1 ? 2 : 4;
  std::uint32_t header_length = 0;
  std::memcpy(&header_length, &file[8], length_bytes);
  file.remove_prefix(8 + length_bytes);
  const std::string_view header = file.substr(0, header_length);
  file.remove_prefix(header.size());

  const std::string_view descr = value_of(header, "descr");
  Array array{parse_type(descr), parse_shape(value_of(header, "shape")), std::string(file)};
  const std::size_t size = size_of(array.dtype);
  const std::int64_t count = TensorDesc::packed(array.dtype, array.shape).element_count();
  if (file.size() % size != 0 || std::cmp_not_equal(file.size() / size, count)) {
    throw InvalidArgument(
        fmt::format("it holds {} bytes of data, expected {} values of {} for shape {}", file.size(),
                    count, to_string(array.dtype), to_string(array.shape)));
  }
  if (descr.starts_with('>')) {
    for (std::size_t at = 0; at < file.size(); at += size) {
      std::reverse(array.bytes.data() + at, array.bytes.data() + at + size);
    }
  }
  if (value_of(header, "fortran_order").starts_with("True"))
    array.bytes = fortran_to_c_order(array);
  return array;
}

Array read_npy(const std::string& path) {
  const std::string file = read_file(path);
  try {
    return decode_npy(file);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("{}: {}", path, error.what()));
  }
}

void write_npy(const std::string& path, const Array& array) {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::file_status existing = fs::status(path, error);
  // A pipe or a device has to be written to, not replaced, and a link has to stay a link.
  const bool in_place = fs::exists(existing) && !fs::is_regular_file(existing);
  const std::string target = fs::is_regular_file(existing) ? fs::canonical(path).string() : path;
  const std::string written = in_place ? path : fmt::format("{}.{}.partial", target, getpid());
  std::ofstream stream(written, std::ios::binary);
  stream << encode_header(array) << array.bytes;
  stream.close();
  error = stream ? std::error_code() : std::error_code(errno, std::generic_category());
  if (!error && fs::is_regular_file(existing))
    fs::permissions(written, existing.permissions(), error);
  if (!error && !in_place) fs::rename(written, target, error);
  if (error) {
    const std::string reason = error.message();
    if (!in_place) fs::remove(written, error);
    throw Error(fmt::format("cannot write {}: {}", path, reason));
  }
}

}  // namespace faltung::cli
