// The f32 tensors of a forward problem: inputs of ones, and an output that starts as NaN.
#pragma once

#include <cmath>
#include <vector>

#include "faltung/engine.hpp"

namespace faltung::test {

/// Few outputs with long sums: every quick algorithm needs workspace, on a GPU to split the sums.
inline Problem needing_workspace() {
  return Problem::parse("x=4x1024x6x6 w=32x1024x3x3 allow_transforms=0");
}
constexpr float long_sum = 1024 * 3 * 3;

class Ones {
 public:
  Ones(Engine& engine, const Problem& problem, Device device)
      : problem_(problem),
        device_(device),
        x_(filled(engine, problem.x(), 1)),
        w_(filled(engine, problem.w(), 1)),
        y_(filled(engine, problem.y(), NAN)) {}

  Tensors tensors() const { return {.x = x_.data(), .w = w_.data(), .out = y_.data()}; }

  void forward(Engine& engine, Stream stream = {}) const {
    engine.forward({x_.data(), problem_.x(), device_}, {w_.data(), problem_.w(), device_},
                   {y_.data(), problem_.y(), device_}, problem_.options(), stream);
  }

  /// Leaves the output as NaN again.
  std::vector<float> result() const {
    std::vector<float> values(problem_.y().element_count());
    y_.download(values.data());
    Buffer(y_).upload(std::vector(values.size(), NAN).data());
    return values;
  }

 private:
  Buffer filled(Engine& engine, const TensorDesc& desc, float value) const {
    Buffer buffer = engine.allocate(desc.element_count() * sizeof(float), device_);
    buffer.upload(std::vector(desc.element_count(), value).data());
    return buffer;
  }

  Problem problem_;
  Device device_;
  Buffer x_;
  Buffer w_;
  Buffer y_;
};

}  // namespace faltung::test
