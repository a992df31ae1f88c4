// One convolution from files to a file. A file's axes are in memory order: with layout=nhwc an
// image is saved as batch, space, channels.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <sstream>

#include "files.hpp"
#include "npy.hpp"
#include "report.hpp"

namespace faltung::cli {
namespace {

// The problem as typed, which the files complete.
class Text {
 public:
  explicit Text(const std::string& text) : text_(text) {
    std::istringstream words(text);
    for (std::string word; words >> word;) {
      const std::size_t equals = word.find('=');
      if (equals == std::string::npos) {
        operation_ = word;
      } else if (word.find("_strides=") != std::string::npos) {
        throw InvalidArgument(fmt::format("got {}, expected no strides: files are packed", word));
      } else {
        fields_[word.substr(0, equals)] = word.substr(equals + 1);
      }
    }
  }

  const std::string& operation() const { return operation_; }
  Problem problem() const { return Problem::parse(text_); }

  std::string value(const std::string& key) const {
    const auto found = fields_.find(key);
    return found == fields_.end() ? "" : found->second;
  }

  void learn(const std::string& key, const std::string& learnt, const std::string& path) {
    if (fields_.emplace(key, learnt).second) text_ += fmt::format(" {}={}", key, learnt);
    if (value(key) != learnt) {
      throw InvalidArgument(
          fmt::format("{} has {}={}, expected {}={} as in the problem or an "
                      "earlier file",
                      path, key, learnt, key, value(key)));
    }
  }

  // The logical axis that each axis of a tensor's file stands for.
  std::vector<int> file_axes(const std::string& tensor, int rank) const {
    std::vector<int> axes(rank);
    std::iota(axes.begin(), axes.end(), 0);
    const std::string format =
        tensor == "w" && !value("filter").empty() ? value("filter") : value("layout");
    if (rank >= 3 && format == "hwio") {
      std::swap(axes[0], axes[1]);
      std::ranges::rotate(axes, axes.begin() + 2);
    } else if (rank >= 3 && (format.ends_with('c') || format == "ohwi")) {
      std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
    }
    return axes;
  }

 private:
  std::string text_;
  std::string operation_ = "forward";
  std::map<std::string, std::string> fields_;
};

struct Input {
  const char* flag;
  /// Its name in the text form.
  std::string tensor;
  std::string path;
  const void* Tensors::* slot;
  bool needed;
};

struct Recipe {
  std::vector<Input> inputs;
  std::string output;
};

Recipe recipe_for(const std::string& operation, const RunArguments& files) {
  const std::map<std::string, std::pair<std::string_view, std::string>> reads_and_writes{
      {"forward", {"xw", "y"}},
      {"transposed", {"xw", "y"}},
      {"backward_data", {"yw", "x"}},
      {"backward_filter", {"xy", "w"}},
      {"backward_bias", {"y", "bias"}}};
  const auto found = reads_and_writes.find(operation);
  if (found == reads_and_writes.end()) {
    throw InvalidArgument(
        fmt::format("got '{}', expected forward, transposed, backward_data, "
                    "backward_filter, backward_bias or a field",
                    operation));
  }
  const auto reads = [&](char name) {
    return found->second.first.find(name) != std::string_view::npos;
  };
  return {
      {{"--x", "x", files.x, operation == "transposed" ? &Tensors::dy : &Tensors::x, reads('x')},
       {"--w", "w", files.w, &Tensors::w, reads('w')},
       {"--dy", "y", files.dy, &Tensors::dy, reads('y')},
       {"--bias", "bias", files.bias, &Tensors::bias, !files.bias.empty() && reads('w')}},
      found->second.second};
}

Array load_input(Text& text, const Input& input) {
  Array array = read_npy(input.path);
  text.learn("dtype", std::string(to_string(array.dtype)), input.path);
  Dims shape = array.shape;
  for (int place = 0; const int axis : text.file_axes(input.tensor, shape.size())) {
    shape[axis] = array.shape[place++];
  }
  text.learn(input.tensor, input.tensor == "bias" ? "1" : to_string(shape), input.path);
  return array;
}

void expect_array(const std::string& path, const Array& array, DType dtype, const Dims& shape) {
  if (array.dtype == dtype && array.shape == shape) return;
  throw InvalidArgument(fmt::format("{} holds {} of shape {}, expected {} of shape {}", path,
                                    to_string(array.dtype), to_string(array.shape),
                                    to_string(dtype), to_string(shape)));
}

Buffer upload(Session& session, const Array& array) {
  Buffer buffer = session.engine.allocate(array.bytes.size(), session.device);
  buffer.upload(array.bytes.data());
  return buffer;
}

}  // namespace

int run(Session& session, const RunArguments& arguments) {
  Text text(arguments.problem);
  const Recipe recipe = recipe_for(text.operation(), arguments);
  std::vector<Buffer> buffers;
  Tensors tensors;
  std::optional<Array> bias;
  for (const Input& input : recipe.inputs) {
    if (input.needed == input.path.empty()) {
      throw InvalidArgument(fmt::format("{} {} {}", text.operation(),
                                        input.needed ? "needs" : "does not read", input.flag));
    }
    if (!input.needed) continue;
    Array array = load_input(text, input);
    tensors.*input.slot = buffers.emplace_back(upload(session, array)).data();
    if (input.tensor == "bias") bias = std::move(array);
  }

  const Problem problem = text.problem();
  if (problem.pass() == Pass::backward_filter && problem.bias())
    throw InvalidArgument("backward_filter got bias=1, expected one output to write to --out");
  if (const Operand last = problem.operands().back().operand; last > Operand::bias)
    throw InvalidArgument(
        "got a block with further operands, expected only those of --x, --w, --dy and --bias");
  expect_writable(arguments.out);
  const TensorDesc& desc = problem.output();
  if (bias) expect_array(arguments.bias, *bias, desc.dtype, desc.shape[1]);
  Dims shape;
  for (const int axis : text.file_axes(recipe.output, desc.shape.size())) {
    shape.push_back(desc.shape[axis]);
  }
  Buffer out = session.engine.allocate(desc.element_count() * size_of(desc.dtype), session.device);
  if (problem.options().beta != 0) {
    const Array old = read_npy(arguments.out);
    expect_array(arguments.out, old, desc.dtype, shape);
    out.upload(old.bytes.data());
  }
  tensors.out = out.data();
  const Plan plan = session.engine.plan(problem, session.device);
  plan.run(tensors);
  const bool is_on_host = session.device == Device::cpu();
  const Buffer host = is_on_host ? out : session.engine.allocate(out.size(), Device::cpu());
  if (!is_on_host) out.download(host.data());
  write_npy(arguments.out, desc.dtype, shape, {static_cast<const char*>(host.data()), host.size()});

  if (session.json) {
    Json document{{"device", to_string(session.device)},
                  {"problem", to_string(problem)},
                  {"out", arguments.out},
                  {"shape", std::vector(shape.begin(), shape.end())}};
    document.update(to_json(plan.candidate()));
    document["statistics"] = to_json(session.engine.statistics());
    print_json(document);
  } else {
    fmt::print("{}: {} {}, by {} on {}\n", arguments.out, to_string(shape), to_string(desc.dtype),
               to_string(plan.candidate()), to_string(session.device));
  }
  return success;
}

}  // namespace faltung::cli
