// Finds the edges in a short signal: with one call, and then with a plan.
#include <exception>
#include <faltung/faltung.hpp>
#include <iostream>
#include <vector>

namespace {

void print(const std::vector<float>& values) {
  for (const float value : values) std::cout << value << ' ';
  std::cout << '\n';
}

void find_edges() {
  const std::vector<float> signal{0, 0, 0, 9, 9, 9};
  const std::vector<float> filter{-1, 0, 1};
  std::vector<float> edges(signal.size());
  const auto x = faltung::TensorDesc::packed(faltung::DType::f32, {1, 1, 6});
  const auto w = faltung::TensorDesc::packed(faltung::DType::f32, {1, 1, 3});

  faltung::Engine engine;
  engine.forward({signal.data(), x}, {filter.data(), w}, {edges.data(), x},
                 {.padding = faltung::same});
  print(edges);

  const faltung::Problem problem(faltung::Pass::forward, {x, w}, {.padding = faltung::same});
  const faltung::Plan plan = engine.plan(problem);
  std::vector<float> again(problem.y().element_count());
  plan.run({.x = signal.data(), .w = filter.data(), .out = again.data()});
  print(again);
  std::cout << problem << " ran by " << plan.candidate().algorithm << '\n';
}

}  // namespace

int main() {
  try {
    find_edges();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
