#include "fuzz/parsers.hpp"

#include <fmt/core.h>

#include <stdexcept>

#include "faltung/faltung.hpp"
#include "files.hpp"
#include "npy.hpp"
#include "runtime/digest.hpp"
#include "store/tier.hpp"

namespace faltung::test {
namespace {

void promise(bool is_kept, const std::string& what) {
  if (!is_kept) throw std::logic_error(what);
}

// Any exception but InvalidArgument passes through, as a fault.
template <class Work>
bool is_accepted(const Work& work) {
  try {
    work();
    return true;
  } catch (const InvalidArgument& error) {
    const std::string_view message = error.what();
    promise(!message.empty() && message.size() < 2000, "the message is empty or endless");
    return false;
  }
}

void expect_round_trip(const Problem& problem) {
  const std::string text = to_string(problem);
  bool is_same = false;
  is_accepted([&] { is_same = Problem::parse(text) == problem; });
  promise(is_same, text + " does not read back");
}

bool accepts_problem(std::string_view bytes) {
  return is_accepted([&] { expect_round_trip(Problem::parse(bytes)); });
}

bool accepts_layers(std::string_view bytes) {
  return is_accepted([&] {
    for (const Layer& layer : parse_layers(bytes, {.device = Device::cpu()}))
      expect_round_trip(layer.problem);
  });
}

bool accepts_npy(std::string_view bytes) {
  std::string copy(bytes);
  const cli::FilePtr file(fmemopen(copy.data(), copy.size(), "rb"), std::fclose);
  return file && is_accepted([&] {
           const cli::Array array = cli::read_npy(file.get());
           const std::size_t count = TensorDesc::packed(array.dtype, array.shape).element_count();
           promise(array.bytes.size() == count * size_of(array.dtype), "the data has another size");
         });
}

std::string encode_any(const Record& record) {
  if (const auto* ranking = std::get_if<Ranking>(&record)) return encode(*ranking);
  if (const auto* kernel = std::get_if<StoredKernel>(&record)) return encode(*kernel);
  return "";
}

// It adds the checksum, which would otherwise keep every mutation from the fields.
bool accepts_record(std::string_view bytes) {
  is_accepted([&] { decode_export_header(bytes); });
  decode(bytes);
  if (bytes.empty()) return false;
  const Record record =
      decode(fmt::format(R"({{"checksum":"{}",{})", hex_digest_of(bytes), bytes.substr(1)));
  if (std::holds_alternative<Unreadable>(record)) return false;
  const Path place = place_of(record);
  promise(place.is_relative() && place.string().find("..") == std::string::npos,
          place.string() + " is outside the store");
  promise(place_of(decode(encode_any(record))) == place, "the record does not read back");
  return true;
}

std::string npy_file(char version, const std::string& header, std::size_t data_bytes) {
  return std::string("\x93NUMPY") + version + '\0' + static_cast<char>(header.size()) +
         std::string(version == 1 ? 1 : 3, '\0') + header + std::string(data_bytes, '1');
}

}  // namespace

const std::vector<Parser>& parsers() {
  static const std::vector<Parser> all{
      {"text_form",
       accepts_problem,
       {"forward x=2x4x9x8 w=6x2x3x2 stride=2x1 pad=3:0x1 dilation=2 groups=2 layout=nhwc",
        "transposed x=1x16x7 w=16x3x3 stride=2 pad=same bias=1 activation=gelu alpha=0.5 beta=-2",
        "transposed x=1x2x7x7 w=2x3x3x3 stride=2 pad=1 output_padding=1 filter=hwio flip=1",
        "backward_filter x=2x1x4x5x6 w=1x1x1x2x3 pad=causal x_strides=0x1x-40x6x1 w_align=4",
        "backward_bias y=2x3x4 y_strides=24x8x2 bias_strides=2 deterministic=1 allow_tf32=1",
        "backward_data x=1x3x5x5 w=2x3x3x3 dtype=bf16"}},
      {"table",
       accepts_layers,
       {"name\tbatch\tin_channels\tsize\tout_channels\tkernel\tpad\tgroups\tcpu_batch\n"
        "dw\t64\t8\t9x9\t8\t3\t2:0\t8\t4\n",
        "\xef\xbb\xbfTitle\r\nName;Pass;Batch;In_Channels;Size;Out_Channels;Kernel;stride\r\n"
        "\"a;\"\"b\";forward;2;3;8x8x8;4;3x1x1;2\r\n",
        "# list\nx=1x2x8 w=2x2x3 bias=1 name=a family=b # last\n"}},
      {"benchdnn",
       accepts_layers,
       {"--reset # options\nic3oc64ih224kh7sh2ph3 ic16oc16ih56oh28kh3sh2\n",
        "g4mb1_ic8oc8_\\\nid9od4kd2sd2dd1pd0ih56oh28kh1sh2iw9ow2kw3dw1pw0n\"down*2\"\n"}},
      {"npy",
       accepts_npy,
       {npy_file(1, "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }\n", 24),
        npy_file(2, "{'descr': '>f8', 'fortran_order': True, 'shape': (2, 1, 2), }\n", 32),
        npy_file(3, "{'descr': '|V2', 'fortran_order': True, 'shape': (0, 5L), }\n", 0)}},
      {"record",
       accepts_record,
       {R"({"binary":"AP8gYmluYXJ5","compiler":"c","format":1,"kind":"kernel","name":"k","source":"1"})",
        R"({"candidates":[{"algorithm":"a","checked":true,"config":"b","deterministic":true,)"
        R"("half_accumulation":false,"nanoseconds":10000,"outcome":"timed","parts":"","reason":"",)"
        R"("workspace_bytes":4096}],"device":"d","effort":"tune","format":1,"kind":"ranking",)"
        R"("layer":"l","pin":"","problem":"p","sizes":[2,8]})"}}};
  return all;
}

}  // namespace faltung::test
