#include "cuda/algorithms/pointwise/borders.hpp"

#include <numeric>
#include <utility>
#include <vector>

namespace faltung::cuda {
namespace {

struct Border {
  Copy fill;
  Index offset_bytes;
};

class BorderedPlan final : public Executable {
 public:
  BorderedPlan(ExecutablePtr patches, std::vector<Border> borders)
      : patches_(std::move(patches)), borders_(std::move(borders)) {}

  void run(const Tensors& tensors, void* workspace, Stream stream) const override {
    patches_->run(tensors, workspace, stream);
    for (const auto& [fill, offset_bytes] : borders_) {
      void* const first = static_cast<std::byte*>(tensors.out) + offset_bytes;
      fill(first, first, nullptr, stream);
    }
  }

  std::size_t workspace_bytes() const override { return patches_->workspace_bytes(); }

 private:
  ExecutablePtr patches_;
  std::vector<Border> borders_;
};

}  // namespace

ExecutablePtr with_borders(Gpu& gpu, const Problem& problem, ExecutablePtr patches) {
  if (problem.pass() != Pass::backward_data) return patches;
  std::vector<Border> borders;
  TensorDesc rest = problem.x();
  for (int axis = 2; axis < rest.shape.size(); ++axis) {
    const Index covered = problem.y().shape[axis] * problem.options().stride[axis - 2];
    if (covered >= rest.shape[axis]) continue;
    TensorDesc border = rest;
    border.shape[axis] -= rest.shape[axis] = covered;
    const Index offset_bytes = covered * rest.strides[axis] * Index(size_of(rest.dtype));
    border.alignment = int(std::gcd(offset_bytes, Index{rest.alignment}));
    // Shifted that far, nothing is left of the source.
    Dims shift = border.shape;
    for (int other = 0; other < shift.size(); ++other) shift[other] *= other == axis ? 1 : 0;
    borders.push_back(
        {plan_copy(gpu, {border, border, shift, epilogue_of(problem)}), offset_bytes});
  }
  if (borders.empty()) return patches;
  return std::make_shared<BorderedPlan>(std::move(patches), std::move(borders));
}

}  // namespace faltung::cuda
