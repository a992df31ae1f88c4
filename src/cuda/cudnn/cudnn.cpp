#include "cuda/cudnn/cudnn.hpp"

#include <fmt/core.h>

#include <mutex>

#include "cuda/cudnn/engines.hpp"
#include "cuda/cudnn/graph.hpp"
#include "faltung/error.hpp"

namespace faltung::cuda {
namespace {

using cudnn::api;
using cudnn::Descriptor;

// Two threads must not use a handle or a plan at once. Planning borrows a handle from a pool, so
// that engines compile in parallel; runs take turns on one, which they hold only to launch.
class Handles {
 public:
  explicit Handles(const Context& context) : context_(context) {}

  template <class Use>
  auto for_planning(const Use& use) {
    const Context::Scope scope(context_);
    const std::shared_ptr<cudnnContext> handle = borrow();
    return use(handle.get());
  }

  void execute(const Descriptor& plan, const Descriptor& pack, Stream stream) {
    const Context::Scope scope(context_);
    const std::scoped_lock lock(running_mutex_);
    cudnn::check(api().cudnnSetStream(running_.get(), native(stream)), "use the stream");
    cudnn::check(api().cudnnBackendExecute(running_.get(), plan.get(), pack.get()), "run");
  }

 private:
  std::shared_ptr<cudnnContext> create() const {
    cudnnHandle_t handle = nullptr;
    cudnn::check(api().cudnnCreate(&handle), "start");
    return {handle, [this, destroy = api().cudnnDestroy](cudnnHandle_t owned) {
              const Context::Scope scope(context_);
              destroy(owned);
            }};
  }

  std::shared_ptr<cudnnContext> borrow() {
    const std::scoped_lock lock(pool_mutex_);
    if (!running_) running_ = create();
    if (idle_.empty()) idle_.push_back(create());
    const std::shared_ptr<cudnnContext> handle = std::move(idle_.back());
    idle_.pop_back();
    return {handle.get(), [this, handle](cudnnHandle_t) {
              const std::scoped_lock returning(pool_mutex_);
              idle_.push_back(handle);
            }};
  }

  const Context& context_;
  std::mutex pool_mutex_;
  std::vector<std::shared_ptr<cudnnContext>> idle_;
  std::mutex running_mutex_;
  std::shared_ptr<cudnnContext> running_;
};

class CudnnPlan final : public Executable {
 public:
  CudnnPlan(Handles& handles, Pass pass, Descriptor plan)
      : handles_(handles),
        pass_(pass),
        plan_(std::move(plan)),
        workspace_bytes_(plan_.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)) {}

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    const std::array<const void*, 3> addresses{
        pass_ == Pass::backward_data ? tensors.out : tensors.x,
        pass_ == Pass::backward_filter ? tensors.out : tensors.w,
        pass_ == Pass::forward ? tensors.out : tensors.dy};
    // cuDNN takes addresses only in a descriptor that cannot change once it is finished.
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set_integers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, cudnn::tensor_ids)
        .set_raw(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses.size(),
                 static_cast<const void*>(addresses.data()))
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
        .finalize("take the addresses");
    handles_.execute(plan_, pack, stream);
  }

 private:
  Handles& handles_;
  Pass pass_;
  Descriptor plan_;
  std::size_t workspace_bytes_;
};

class Cudnn final : public Algorithm {
 public:
  explicit Cudnn(const Context& context) : handles_(context) {}

  std::string_view name() const override { return "cudnn"; }

  Offer offer(const Problem& problem) const override {
    if (std::string obstacle = cudnn::find_obstacle(problem); !obstacle.empty()) {
      return refuse(std::move(obstacle));
    }
    return {handles_.for_planning(
                [&](cudnnHandle_t handle) { return cudnn::list_engines(problem, handle); }),
            "no engine takes the problem under its math policy"};
  }

  ExecutablePtr plan(const Problem& problem, const Config& config,
                     const std::vector<ExecutablePtr>& /*parts*/) const override {
    return handles_.for_planning([&](cudnnHandle_t handle) {
      return std::make_shared<CudnnPlan>(handles_, problem.pass(),
                                         cudnn::make_execution_plan(problem, config, handle));
    });
  }

 private:
  mutable Handles handles_;
};

}  // namespace

std::string cudnn_version() {
  const std::size_t version = api().cudnnGetVersion();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::unique_ptr<const Algorithm> make_cudnn(const Context& context) {
  return std::make_unique<Cudnn>(context);
}

}  // namespace faltung::cuda
