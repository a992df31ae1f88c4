#include "support/test_data.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <random>

#include "problem/operands.hpp"

namespace faltung::test {
namespace {

constexpr double endless = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

class Painter {
 public:
  Painter(const Problem& problem, std::uint64_t seed) : problem_(problem), random_(seed) {}

  OperandValues paint(Data data) {
    for (const auto& [operand, role, desc] : problem_.operands()) {
      Values& values = values_of(operands_, operand);
      values.resize(desc.element_count());
      for (double& value : values) value = static_cast<double>(random_() >> 11U) * 0x1p-52 - 1;
    }
    const Operand image = image_of(problem_.pass());
    const Operand filter = filter_of(problem_.pass());
    if (data == Data::integers) make_integers();
    if (data == Data::specks) add_specks(image);
    if (data == Data::spoiled_filter) add_specks(filter);
    if (data == Data::wide_range) widen(image, filter);
    if (data == Data::level) level(image);
    if (data == Data::overflowed) overflow(image, filter);
    for (const auto& [operand, role, desc] : problem_.operands()) {
      for (double& value : values_of(operands_, operand)) value = round_to(desc.dtype, value);
    }
    return std::move(operands_);
  }

 private:
  bool chance(unsigned percent) { return random_() % 100 < percent; }
  double one_of(std::initializer_list<double> values) {
    return values.begin()[random_() % values.size()];
  }

  template <class Change>
  void change_all(Operand operand, const Change& change) {
    for (double& value : values_of(operands_, operand)) value = change(value);
  }

  // Multiplies a box that spans some axes and cuts the others.
  void scale_box(Operand operand, double factor) {
    Values& values = values_of(operands_, operand);
    if (values.empty()) return;
    const Dims& shape = find_operand(problem_, operand)->shape;
    std::vector<std::array<std::int64_t, 2>> ranges;
    for (const std::int64_t size : shape) {
      const auto cut = [&] { return static_cast<std::int64_t>(random_() % size); };
      std::array range{chance(40) ? 0 : cut(), chance(40) ? size - 1 : cut()};
      if (chance(std::ssize(ranges) < 2 ? 60 : 15)) range = {0, size - 1};
      std::ranges::sort(range);
      ranges.push_back(range);
    }
    for (std::int64_t at = 0; at < std::ssize(values); ++at) {
      bool is_inside = true;
      std::int64_t rest = at;
      for (int axis = shape.size() - 1; axis >= 0 && is_inside; rest /= shape[axis--])
        is_inside = rest % shape[axis] >= ranges[axis][0] && rest % shape[axis] <= ranges[axis][1];
      if (is_inside) values[at] *= factor;
    }
  }

  void make_integers() {
    const double largest = one_of({1.5, 12, 40});
    for (const auto& [operand, role, desc] : problem_.operands())
      change_all(operand, [&](double value) { return std::round(value * largest); });
  }

  // The last element lies where tiles reach past the end.
  void add_specks(Operand operand) {
    Values& values = values_of(operands_, operand);
    if (values.empty()) return;
    values.back() = one_of({not_a_number, endless, -endless});
    for (auto count = random_() % 4; count > 0; --count)
      values[random_() % values.size()] = one_of({not_a_number, endless, -endless});
  }

  void widen(Operand image, Operand filter) {
    const DType dtype = problem_.dtype();
    const bool is_f16 = dtype == DType::f16;
    if (chance(40)) change_all(image, [](double value) { return std::max(value, 0.0); });
    if (chance(25)) change_all(filter, [](double value) { return std::abs(value); });
    for (auto count = 1 + random_() % 3; count > 0; --count)
      scale_box(image, is_f16 ? one_of({0, 0, 20, 0.01}) : one_of({0, 0, 1e4, 30, 0.1, 1e-5}));
    for (auto count = random_() % 3; count > 0; --count)
      scale_box(filter, is_f16 ? one_of({0, 0.01}) : one_of({0, 0, 1e3, 0.1, 1e-4}));
    if (chance(15) && !is_f16) {
      const double scale = dtype == DType::f64 ? one_of({1e-200, 1e200}) : one_of({1e-18, 1e20});
      change_all(image, [&](double value) { return value * scale; });
    }
    if (Values& values = values_of(operands_, image); chance(35) && !values.empty()) {
      // A vendor's TF32 rounds the lowest float to infinity.
      const double lowest_float = problem_.options().math.allow_tf32 ? -3.4e38 : -0x1.fffffep127;
      const std::array lowest{-1.7e308, lowest_float, -65504.0, -0x1.fep127};
      values[random_() % values.size()] = one_of({1e3, lowest.at(static_cast<std::size_t>(dtype))});
    }
  }

  void level(Operand image) {
    for (const Operand operand : {Operand::x, Operand::w, Operand::y, Operand::bias}) {
      const double level = 0.01 + static_cast<double>(random_() % 1000) / 3001;
      change_all(operand, [&](double) { return level; });
    }
    scale_box(image, 0);
    scale_box(image, one_of({0, 0.125}));
  }

  void overflow(Operand image, Operand filter) {
    if (chance(50)) {
      change_all(image, [](double) { return endless; });
      change_all(filter, [](double value) { return std::abs(value) + 0.25; });
      if (chance(50)) scale_box(image, -1);
    } else {
      scale_box(image, not_a_number);
      scale_box(image, endless);
    }
  }

  const Problem& problem_;
  std::mt19937_64 random_;
  OperandValues operands_;
};

}  // namespace

std::string_view to_string(Data data) {
  constexpr std::array names{"random", "integers",       "specks",    "wide_range",
                             "level",  "spoiled_filter", "overflowed"};
  return names.at(static_cast<std::size_t>(data));
}

Operand filter_of(Pass pass) { return pass == Pass::backward_filter ? Operand::y : Operand::w; }

Values& values_of(OperandValues& operands, Operand operand) {
  const std::array members{&operands.x, &operands.w, &operands.y, &operands.bias};
  return *members.at(static_cast<std::size_t>(operand));
}

OperandValues draw(const Problem& problem, Data data, std::uint64_t seed) {
  return Painter(problem, seed).paint(data);
}

}  // namespace faltung::test
