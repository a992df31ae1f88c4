#include "page/roofline.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "jobs.hpp"
#include "page/markup.hpp"
#include "report.hpp"

namespace faltung::cli {
namespace {

// Logarithmic, over whole powers of ten.
class Scale {
 public:
  Scale(const std::vector<double>& values, double from_pixel, double to_pixel)
      : first_(static_cast<int>(std::floor(std::log10(std::ranges::min(values) / margin)))),
        last_(static_cast<int>(std::ceil(std::log10(std::ranges::max(values) * margin)))),
        from_(from_pixel),
        to_(to_pixel) {}

  int first_power() const { return first_; }
  int last_power() const { return last_; }
  double pixel_of_power(double power) const {
    return from_ + (to_ - from_) * (power - first_) / (last_ - first_);
  }
  double pixel(double value) const { return pixel_of_power(std::log10(value)); }

 private:
  static constexpr double margin = 1.2;
  int first_;
  int last_;
  double from_;
  double to_;
};

constexpr double plot_left = 80;
constexpr double plot_right = 860;
constexpr double plot_top = 16;
constexpr double plot_bottom = 400;
constexpr double giga = 1e9;

double intensity_of(const Problem& problem) {
  double elements = 0;
  for (const TensorDesc* tensor : {&problem.x(), &problem.w(), &problem.y()})
    elements += static_cast<double>(tensor->element_count());
  return problem.flops() / elements / static_cast<double>(size_of(problem.dtype()));
}

double gigaflops_of(const Measurement& one) {
  return one.job.problem.flops() / one.seconds() / giga;
}

std::string draw_grid(const Scale& across, const Scale& up) {
  std::string svg;
  for (int power = across.first_power(); power <= across.last_power(); ++power) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0:.1f} {1}V{2}"/><text x="{0:.1f}" y="{3}">{4:.9g}</text>)",
        across.pixel_of_power(power), plot_top, plot_bottom, plot_bottom + 18, std::pow(10, power));
  }
  for (int power = up.first_power(); power <= up.last_power(); ++power) {
    svg += fmt::format(
        R"(<path class="grid" d="M{1} {0:.1f}H{2}"/><text class="end" x="{3}" y="{0:.1f}" dy="4">{4:.9g}</text>)",
        up.pixel_of_power(power), plot_left, plot_right, plot_left - 6, std::pow(10, power));
  }
  return svg + fmt::format(R"(<text x="{}" y="{}">Operations per byte</text>)"
                           R"svg(<text transform="translate(14 {}) rotate(-90)">GFLOP/s</text>)svg",
                           (plot_left + plot_right) / 2, plot_bottom + 42,
                           (plot_top + plot_bottom) / 2);
}

}  // namespace

std::string draw_roofline(const Roofs& roofs, const std::vector<Measurement>& measurements) {
  const double ridge = roofs.flops / roofs.bytes_per_second;
  const double peak = roofs.flops / giga;
  std::vector intensities{ridge / 2, ridge * 2};
  std::vector rates{peak / 2, peak};
  for (const Measurement& one : measurements) {
    intensities.push_back(intensity_of(one.job.problem));
    rates.push_back(gigaflops_of(one));
  }
  const Scale across(intensities, plot_left, plot_right);
  const Scale up(rates, plot_bottom, plot_top);
  // The slope enters the plot through its left or its lower edge.
  const double entry =
      std::max(std::pow(10, across.first_power()), std::pow(10, up.first_power()) * ridge / peak);

  std::string svg = R"(<svg viewBox="0 0 890 450" role="img" aria-label="Roofline plot">)";
  svg += draw_grid(across, up);
  svg += fmt::format(R"(<path class="roof" d="M{:.1f} {:.1f}L{:.1f} {:.1f}H{}"/>)",
                     across.pixel(entry), up.pixel(peak * entry / ridge), across.pixel(ridge),
                     up.pixel(peak), plot_right);
  for (const Measurement& one : measurements) {
    const Problem& problem = one.job.problem;
    svg += fmt::format(
        "\n"
        R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="4.5"><title>{}: {}</title></circle>)",
        to_string(problem.pass()), across.pixel(intensity_of(problem)), up.pixel(gigaflops_of(one)),
        escaped(label_of(one.job)), format_throughput(problem.flops(), one.seconds()));
  }
  return svg + "</svg>\n";
}

}  // namespace faltung::cli
