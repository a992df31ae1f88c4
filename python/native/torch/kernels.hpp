// Our kernel for aten::convolution and aten::convolution_backward. Python describes each kind of
// call once, and calls like it then run without the GIL.
#pragma once

#include <thread>
#include <unordered_map>

#include "eager_call.hpp"
#include "scope.hpp"

namespace faltung::python {

class Kernels {
 public:
  /// Makes the one of the process, which is never freed: a kernel may run to the very end. Both
  /// functions take an operator's arguments, and return an EagerCall.
  static Kernels& start(nb::handle functions, Scope scope, nb::callable describe_forward,
                        nb::callable describe_backward);

  /// Without it, the dispatcher has PyTorch's own kernels. Taking a kernel out while another thread
  /// is in it is not safe, so ours stays once another thread has convolved.
  void set_installed(bool is_installed);
  /// Has every call described again.
  void forget();
  /// See EagerCall::note_picks.
  void note_picks();

  /// It serves every call, whatever the scope says.
  std::atomic<bool> is_everywhere = false;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Calls = std::unordered_map<std::string, std::shared_ptr<EagerCall>, Hash, std::equal_to<>>;

  Kernels(nb::handle functions, Scope scope, nb::callable describe_forward,
          nb::callable describe_backward);

  libtorch::Results run(libtorch::Arguments& arguments);
  void note_thread();
  bool covers(const libtorch::Arguments& arguments, const Inputs& inputs);
  std::shared_ptr<EagerCall> call_for(const libtorch::Arguments& arguments, const Inputs& inputs);
  std::shared_ptr<EagerCall> new_call(const libtorch::Arguments& arguments, const Inputs& inputs);
  std::shared_ptr<EagerCall> describe(const libtorch::Arguments& arguments);
  std::shared_ptr<EagerCall> find(std::string_view key) const;
  void keep(std::string_view key, const std::shared_ptr<EagerCall>& call);

  Exchange exchange_;
  Interpreter interpreter_;
  Scope scope_;
  nb::callable describe_forward_;
  nb::callable describe_backward_;
  std::shared_ptr<void> registration_;
  Calls calls_;
  std::atomic<std::thread::id> first_thread_;
  std::atomic<bool> has_several_threads_ = false;
};

}  // namespace faltung::python
