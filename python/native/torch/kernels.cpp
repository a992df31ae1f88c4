#include "kernels.hpp"

#include <fmt/format.h>
#include <nanobind/stl/shared_ptr.h>

namespace faltung::python {
namespace {

constexpr std::size_t most_calls = 4096;

Kernels* process_kernels = nullptr;

// Calls with equal keys differ only in their tensors' contents, and in addresses that are aligned
// alike. With `layout_of_x`, they may also differ in the spatial sizes of x.
class CallKey {
 public:
  CallKey(const libtorch::Arguments& arguments, Inputs inputs,
          std::optional<Layout> layout_of_x = {}) {
    if (layout_of_x) {
      add_each(-1, *layout_of_x, inputs[0].shape.size());
      inputs[0].shape = inputs[0].shape.first(2);
      inputs[0].strides = {};
    }
    for (const auto& [shape, strides, dtype, device_type, device_index, address] : inputs) {
      add(shape);
      add(strides);
      const auto bits = std::bit_cast<std::uintptr_t>(address) | TensorDesc::full_alignment;
      add_each(dtype, device_type, device_index, address == nullptr ? -1 : std::countr_zero(bits));
    }
    for (const auto* list :
         {&arguments.stride, &arguments.padding, &arguments.dilation, &arguments.output_padding})
      add(*list);
    add_each(arguments.transposed, arguments.groups, libtorch::switches_for(inputs[0]));
    if (const auto& mask = arguments.mask) add_each((*mask)[0], (*mask)[1], (*mask)[2]);
  }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(std::int64_t)};
  }

 private:
  void add_each(auto... numbers) { (words_.push_back(static_cast<std::int64_t>(numbers)), ...); }

  void add(std::span<const std::int64_t> values) {
    add_each(values.size());
    for (const std::int64_t value : values) words_.push_back(value);
  }

  fmt::basic_memory_buffer<std::int64_t, 80> words_;
};

}  // namespace

Kernels::Kernels(nb::handle functions, Scope scope, nb::callable describe_forward,
                 nb::callable describe_backward)
    : exchange_(functions.attr("Tensor")),
      interpreter_(functions),
      scope_(std::move(scope)),
      describe_forward_(std::move(describe_forward)),
      describe_backward_(std::move(describe_backward)) {}

Kernels& Kernels::start(nb::handle functions, Scope scope, nb::callable describe_forward,
                        nb::callable describe_backward) {
  libtorch::open();
  process_kernels = new Kernels(functions, std::move(scope), std::move(describe_forward),
                                std::move(describe_backward));
  return *process_kernels;
}

void Kernels::set_installed(bool is_installed) {
  note_thread();
  if (!is_installed && !has_several_threads_) registration_ = nullptr;
  if (!is_installed || registration_) return;
  registration_ = libtorch::replace_kernels([](libtorch::Arguments& arguments) {
    // The tracer records what PyTorch's kernel calls, and would take our result for a constant.
    if (!nb::is_alive() || libtorch::is_tracing()) return libtorch::own_kernel(arguments);
    const auto run = [&] { return process_kernels->run(arguments); };
    // The engine may wait for a thread that is tuning, and that thread takes the GIL.
    return PyGILState_Check() != 0 ? without_gil(run) : run();
  });
}

void Kernels::note_thread() {
  std::thread::id first = first_thread_;
  const std::thread::id own = std::this_thread::get_id();
  if (first == own || has_several_threads_) return;
  if (first != std::thread::id() || !first_thread_.compare_exchange_strong(first, own))
    has_several_threads_ = true;
}

void Kernels::forget() {
  // They are dropped after the lock.
  Calls earlier;
  const std::scoped_lock lock(state_mutex);
  earlier.swap(calls_);
}

void Kernels::note_picks() {
  std::unique_lock lock(state_mutex);
  const Calls known = calls_;
  lock.unlock();
  without_gil([&] {
    for (const auto& [key, call] : known) call->note_picks();
  });
}

libtorch::Results Kernels::run(libtorch::Arguments& arguments) {
  // Autograd's own threads run only while the thread that has called it waits.
  if (!arguments.mask) note_thread();
  Inputs inputs;
  std::ranges::transform(arguments.tensors, inputs.begin(), &libtorch::Tensor::info);
  try {
    if (!is_everywhere && !covers(arguments, inputs)) return libtorch::own_kernel(arguments);
    for (std::size_t at = 0; at < inputs.size(); ++at) {
      // Weights that are mapped from a file can start at any byte.
      if (!inputs.at(at).is_misaligned()) continue;
      arguments.tensors.at(at) = arguments.tensors.at(at).clone();
      inputs.at(at) = arguments.tensors.at(at).info();
    }
    return call_for(arguments, inputs)->run(exchange_, interpreter_, arguments, inputs);
  } catch (const Interrupted&) {
    Interpreter::raise_later();
    return libtorch::own_kernel(arguments);
  }
}

bool Kernels::covers(const libtorch::Arguments& arguments, const Inputs& inputs) {
  bool is_covered = false;
  interpreter_.call([&] {
    is_covered = arguments.mask ? scope_.covers_backward(inputs[1], inputs[2])
                                : scope_.covers_forward(inputs[0], inputs[1]);
  });
  return is_covered;
}

std::shared_ptr<EagerCall> Kernels::call_for(const libtorch::Arguments& arguments,
                                             const Inputs& inputs) {
  const CallKey key(arguments, inputs);
  std::shared_ptr<EagerCall> call = find(key.bytes());
  if (call) return call;
  call = new_call(arguments, inputs);
  keep(key.bytes(), call);
  return call;
}

// Python takes a tenth of a millisecond, since each convolution drives its code out of the caches.
// On a GPU it also starts to compile a new size's gradients, and so is not left out.
std::shared_ptr<EagerCall> Kernels::new_call(const libtorch::Arguments& arguments,
                                             const Inputs& inputs) {
  const std::optional<Layout> layout =
      arguments.mask || !inputs[0].is_on_cpu() ? std::nullopt : layout_of_resizable(inputs[0]);
  if (!layout) return describe(arguments);
  const CallKey layer(arguments, inputs, layout);
  std::shared_ptr<EagerCall> call = find(layer.bytes());
  if (call) call = call->resized(inputs[0]);
  if (call) return call;
  call = describe(arguments);
  if (call->serves_other_sizes()) keep(layer.bytes(), call);
  return call;
}

std::shared_ptr<EagerCall> Kernels::describe(const libtorch::Arguments& arguments) {
  std::shared_ptr<EagerCall> call;
  interpreter_.call([&] {
    const nb::callable& function = arguments.mask ? describe_backward_ : describe_forward_;
    call = nb::cast<std::shared_ptr<EagerCall>>(function(*interpreter_.to_python(arguments)));
  });
  return call;
}

std::shared_ptr<EagerCall> Kernels::find(std::string_view key) const {
  const std::scoped_lock lock(state_mutex);
  const auto known = calls_.find(key);
  return known == calls_.end() ? nullptr : known->second;
}

void Kernels::keep(std::string_view key, const std::shared_ptr<EagerCall>& call) {
  // They are dropped after the lock.
  Calls earlier;
  const std::scoped_lock lock(state_mutex);
  if (calls_.size() >= most_calls) earlier.swap(calls_);
  calls_.emplace(key, call);
}

}  // namespace faltung::python
