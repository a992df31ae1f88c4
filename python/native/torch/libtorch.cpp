#include "libtorch.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "symbols.hpp"

namespace faltung::python::libtorch {
namespace {

using Word = Symbols::Word;

const Symbols& api() {
  static const Symbols symbols;
  return symbols;
}

void check(Symbols::Status status) {
  if (status != 0) throw Error("a function of PyTorch's C interface has failed");
}

template <class Result, class... Parameters, class... Values>
Result result_of(Symbols::Status (*function)(Parameters...), Values... values) {
  Result result{};
  check(function(values..., &result));
  return result;
}

ArrayRef view_of(std::span<const std::int64_t> values) { return {values.data(), values.size()}; }

const TensorValue& value_of(const Tensor& tensor) {
  static const void* const undefined = result_of<void*>(api().new_undefined);
  return *static_cast<const TensorValue*>(tensor ? tensor.handle() : undefined);
}

// An undefined tensor holds no reference, so its place can take this one's.
Tensor adopt(const TensorValue& value) {
  void* const handle = result_of<void*>(api().new_undefined);
  static_cast<TensorValue*>(handle)->implementation = value.implementation;
  return Tensor(handle);
}

// A kernel owns all that is on its stack.
List take_list(Word word) {
  void* const list = std::bit_cast<void*>(word);
  List values;
  values.resize(result_of<std::size_t>(api().list_size, list));
  for (std::size_t at = 0; at < values.size(); ++at)
    values[at] = std::bit_cast<std::int64_t>(result_of<Word>(api().list_item, list, at));
  api().delete_list(list);
  return values;
}

std::optional<Word> take_optional(Word word) {
  const std::unique_ptr<Word> value(std::bit_cast<Word*>(word));
  return value ? std::optional(*value) : std::nullopt;
}

Tensor take_tensor(Word word) { return Tensor(std::bit_cast<void*>(word)); }

// Only its first byte is set.
bool flag_of(Word word) { return (word & 1U) != 0; }

void take_geometry(const Word* stack, Arguments& arguments) {
  arguments.stride = take_list(stack[0]);
  arguments.padding = take_list(stack[1]);
  arguments.dilation = take_list(stack[2]);
  arguments.transposed = flag_of(stack[3]);
  arguments.output_padding = take_list(stack[4]);
  arguments.groups = std::bit_cast<std::int64_t>(stack[5]);
}

Results (*our_kernel)(Arguments&) = nullptr;

void boxed_forward(Word* stack, Word /*arguments*/, Word /*results*/) {
  Arguments arguments{{take_tensor(stack[0]), take_tensor(stack[1]),
                       take_tensor(take_optional(stack[2]).value_or(0))}};
  take_geometry(stack + 3, arguments);
  stack[0] = std::bit_cast<Word>(our_kernel(arguments)[0].release());
}

void boxed_backward(Word* stack, Word /*arguments*/, Word /*results*/) {
  Arguments arguments{{take_tensor(stack[0]), take_tensor(stack[1]), take_tensor(stack[2])}};
  if (const std::optional<Word> sizes = take_optional(stack[3]))
    arguments.bias_sizes = take_list(*sizes);
  take_geometry(stack + 4, arguments);
  const List mask = take_list(stack[10]);
  if (mask.size() != most_tensors)
    throw Error(fmt::format("output_mask has {} values, expected 3", mask.size()));
  std::ranges::transform(mask, arguments.mask.emplace().begin(), flag_of);
  for (Tensor& result : our_kernel(arguments)) *stack++ = std::bit_cast<Word>(result.release());
}

}  // namespace

void open() { api(); }

bool TensorInfo::is_on_cpu() const { return device_type == api().cpu; }

bool TensorInfo::is_misaligned() const {
  const auto* found = std::ranges::find(api().dtypes, dtype);
  return found != api().dtypes.end() &&
         std::bit_cast<std::uintptr_t>(address) % size_of(DType(found - api().dtypes.begin())) != 0;
}

void Tensor::Delete::operator()(void* handle) const { api().delete_tensor(handle); }

Tensor::Tensor(void* handle) : handle_(handle) {
  if (handle != nullptr && !result_of<bool>(api().is_defined, handle)) handle_.reset();
}

Tensor::Tensor(void* address, const TensorDesc& desc, Device device) {
  const bool is_on_cpu = device == Device::cpu();
  handle_.reset(result_of<void*>(
      api().from_blob, address, desc.shape.size(), desc.shape.begin(), desc.strides.begin(), 0,
      api().dtypes.at(static_cast<std::size_t>(desc.dtype)), is_on_cpu ? api().cpu : api().cuda,
      is_on_cpu ? -1 : device.index));
}

Tensor::Tensor(const TensorDesc& desc, Device device) {
  const Symbols& torch = api();
  const auto dtype =
      static_cast<std::int8_t>(torch.dtypes.at(static_cast<std::size_t>(desc.dtype)));
  const ArrayRef shape = view_of(desc.shape);
  if (device == Device::cpu()) {
    *this = adopt(torch.empty_on_cpu(shape, view_of(desc.strides), dtype, false));
    return;
  }
  if (torch.empty_on_cuda == nullptr) throw Error("this PyTorch cannot allocate on an NVIDIA GPU");
  const Symbols::DeviceValue gpu{std::int8_t(torch.cuda), std::int8_t(device.index)};
  *this = adopt(torch.empty_on_cuda(shape, view_of(desc.strides), dtype, gpu));
}

void* Tensor::release() {
  return handle_ ? handle_.release() : result_of<void*>(api().new_undefined);
}

TensorInfo Tensor::info() const {
  if (!handle_) return {};
  const Symbols& torch = api();
  const auto rank = static_cast<std::size_t>(result_of<std::int64_t>(torch.rank, handle()));
  return {{result_of<Symbols::Integers>(torch.shape, handle()), rank},
          {result_of<Symbols::Integers>(torch.strides, handle()), rank},
          result_of<std::int32_t>(torch.dtype, handle()),
          result_of<std::int32_t>(torch.device_type, handle()),
          result_of<std::int32_t>(torch.device_index, handle()),
          result_of<void*>(torch.address, handle())};
}

Tensor Tensor::alias() const {
  return handle_ ? Tensor(result_of<void*>(api().new_handle, handle())) : Tensor();
}

Tensor Tensor::clone() const { return Tensor(result_of<void*>(api().clone, handle())); }

void Tensor::assign(const Tensor& from) const { check(api().copy(handle(), from.handle(), 0)); }

void* Tensor::address() const { return result_of<void*>(api().address, handle()); }

Results own_kernel(const Arguments& arguments) {
  const auto& [tensors, stride, padding, dilation, transposed, output_padding, groups, mask,
               bias_sizes] = arguments;
  const TensorValue& first = value_of(tensors[0]);
  const TensorValue& second = value_of(tensors[1]);
  const TensorValue& third = value_of(tensors[2]);
  if (!mask) {
    return {
        adopt(api().convolution(first, second, third, view_of(stride), view_of(padding),
                                view_of(dilation), transposed, view_of(output_padding), groups))};
  }
  // The dispatcher does this for PyTorch's own kernel.
  const TensorInfo dy = tensors[0].info();
  const std::unique_ptr<void, Symbols::Status (*)(void*)> guard(
      dy.is_on_cpu() ? nullptr : result_of<void*>(api().new_device_guard, dy.device_index),
      api().delete_device_guard);
  const auto [dx, dw, db] = api().convolution_backward(
      first, second, third, bias_sizes ? std::optional(view_of(*bias_sizes)) : std::nullopt,
      view_of(stride), view_of(padding), view_of(dilation), transposed, view_of(output_padding),
      groups, *mask);
  return {adopt(dx), adopt(dw), adopt(db)};
}

std::int64_t switches_for(const TensorInfo& tensor) {
  const Symbols& torch = api();
  void* const context = torch.context();
  std::int64_t bits = 0;
  if (tensor.dtype == torch.dtypes[static_cast<std::size_t>(DType::f32)])
    bits = torch.precision(context, tensor.is_on_cpu() ? Symbols::on_onednn : Symbols::on_cuda,
                           Symbols::in_convolutions);
  for (const Symbols::Switch is_on : torch.switches) bits = 2 * bits + (is_on(context) ? 1 : 0);
  return bits;
}

bool is_tracing() { return api().tracing_state != nullptr && api().tracing_state() != nullptr; }

bool is_profiling() { return api().is_profiling(); }

void parallel_for(std::int64_t count, std::int64_t grain,
                  std::function<void(std::int64_t begin, std::int64_t end)> work) {
  const auto call = [](std::int64_t begin, std::int64_t end, void* function) {
    (*static_cast<decltype(work)*>(function))(begin, end);
  };
  check(api().parallel_for(0, count, grain, call, &work));
}

std::shared_ptr<void> replace_kernels(Results (*kernel)(Arguments&)) {
  our_kernel = kernel;
  const auto libraries = std::make_shared<std::vector<std::shared_ptr<void>>>();
  for (const char* key : {"CPU", "CUDA"}) {
    void* const library = result_of<void*>(api().new_library, "aten", key, "faltung", 0U);
    libraries->emplace_back(library, api().delete_library);
    check(api().set_kernel(library, "convolution", boxed_forward, Symbols::version));
    check(api().set_kernel(library, "convolution_backward", boxed_backward, Symbols::version));
  }
  return libraries;
}

}  // namespace faltung::python::libtorch
