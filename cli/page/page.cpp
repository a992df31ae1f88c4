#include "page/page.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <span>

#include "jobs.hpp"
#include "page/markup.hpp"
#include "page/roofline.hpp"
#include "report.hpp"

namespace faltung::cli {
namespace {

constexpr std::string_view page_head = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>Faltung benchmark</title>
<style>
:root { color-scheme: light dark; --line: #8884; --tint: #888 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem }
section { overflow-x: auto }
table { border-collapse: collapse; width: 100%; min-width: 40rem }
th, td { padding: .3rem .6rem; text-align: left; vertical-align: top; overflow-wrap: anywhere }
tr { border-bottom: 1px solid var(--line) }
small { display: block; opacity: .7 }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.forward { --tint: #2b7bba } .backward_data { --tint: #e08a1e }
.backward_filter { --tint: #1a9e77 } .backward_bias { --tint: #c76aa5 }
.key::before { content: "\25cf\a0"; color: var(--tint) }
.key { margin-right: 1.2rem; display: inline-block }
.track { width: 45% } .track div { height: 1.2rem; background: var(--tint) }
svg { width: 100%; min-width: 40rem; font-size: 13px }
text { fill: currentColor; text-anchor: middle } .end { text-anchor: end }
circle { fill: var(--tint); opacity: .8 }
.grid { stroke: var(--line) } .roof { stroke: currentColor; stroke-width: 2; fill: none }
</style>
<h1>Faltung benchmark</h1>
)";

double total_seconds(std::span<const Measurement> measurements) {
  double total = 0;
  for (const Measurement& one : measurements) total += one.seconds();
  return total;
}

std::string number_cell(std::string_view text) {
  return fmt::format(R"(<td class="number">{})", text);
}

// It serves as the legend too.
std::string pass_shares(const std::vector<Measurement>& timed) {
  std::map<Pass, double> by_pass;
  for (const Measurement& one : timed) by_pass[one.job.problem.pass()] += one.seconds();
  std::string html = "<p>";
  for (const auto& [pass, seconds] : by_pass) {
    html += fmt::format(R"(<span class="key {0}">{0} {1:.0f}%</span>)", to_string(pass),
                        100 * seconds / total_seconds(timed));
  }
  return html + "</p>\n";
}

std::string time_section(std::vector<Measurement> timed) {
  constexpr std::size_t most_bars = 20;
  std::ranges::stable_sort(timed, std::greater(), &Measurement::seconds);
  const auto shown = std::span(timed).first(std::min(timed.size(), most_bars));
  const auto rest = std::span(timed).subspan(shown.size());
  const double total = total_seconds(timed);
  const double longest = std::max(timed.front().seconds(), total_seconds(rest));
  const auto bar = [&](const std::string& label, std::string_view pass, double seconds) {
    return fmt::format(
        R"(<tr><td>{}{}{}<td class="track"><div class="{}" style="width:{:.1f}%"></div>)"
        "\n",
        escaped(label), number_cell(format_seconds(seconds)),
        number_cell(fmt::format("{:.1f}%", 100 * seconds / total)), pass, 100 * seconds / longest);
  };
  std::string html = fmt::format(
      "<h2>Where the time goes</h2>\n<p>One run of each pass takes {} in all.</p>\n{}"
      "<section><table id=\"time\">\n",
      format_seconds(total), pass_shares(timed));
  for (const Measurement& one : shown)
    html += bar(label_of(one.job), to_string(one.job.problem.pass()), one.seconds());
  if (!rest.empty()) html += bar(fmt::format("{} more", rest.size()), "", total_seconds(rest));
  return html + "</table></section>\n";
}

std::string pick_row(const Measurement& one, Device device) {
  const Problem& problem = one.job.problem;
  std::string html = "<tr><td>" + escaped(label_of(one.job));
  if (!one.job.name.empty()) html += "<small>" + escaped(to_string(problem)) + "</small>";
  if (!one.pick.seconds) return html + R"(<td colspan="5">FAILED: )" + escaped(one.pick.reason);
  html += "<td>" + escaped(to_string(one.pick));
  if (!one.cudnn_pick.empty()) html += "<small>against " + escaped(one.cudnn_pick) + "</small>";
  html += number_cell(format_seconds(one.seconds())) +
          number_cell(format_throughput(problem.flops(), one.seconds()));
  if (one.yardstick_seconds <= 0) return html + number_cell("-") + number_cell("-");
  return html + number_cell(format_seconds(one.yardstick_seconds)) +
         number_cell(format_lead(one.yardstick_seconds / one.seconds(), device));
}

std::string pick_section(const std::vector<Measurement>& measurements, Device device) {
  const bool on_cpu = device == Device::cpu();
  std::string html = fmt::format(
      "<h2>Each pick against {}</h2>\n"
      R"(<section><table id="picks"><tr><th>Layer<th>Pick<th class="number">Time)"
      R"(<th class="number">Throughput<th class="number">{}<th class="number">{})"
      "\n",
      on_cpu ? "the FMA peak" : "cuDNN's best engine", on_cpu ? "At peak" : "cuDNN",
      on_cpu ? "Of peak" : "Speed-up");
  for (const Measurement& one : measurements) html += pick_row(one, device) + "\n";
  return html + "</table></section>\n";
}

// Each type has its own rate of arithmetic, and so its own plot.
std::string roofline_section(const std::vector<Measurement>& timed, Device device) {
  std::map<std::string, std::vector<Measurement>> by_type;
  for (const Measurement& one : timed) {
    const Problem& problem = one.job.problem;
    if (problem.pass() == Pass::backward_bias || problem.flops() == 0) continue;
    const bool is_tf32 = device != Device::cpu() && problem.dtype() == DType::f32 &&
                         problem.options().math.allow_tf32;
    by_type[std::string(is_tf32 ? "TF32" : to_string(problem.dtype()))].push_back(one);
  }
  std::string html;
  for (const auto& [type, members] : by_type) {
    const Roofs roofs = measure_roofs(members.front().job.problem, device);
    html += fmt::format(
        "<h2>Roofline in {}</h2>\n<p>The roof rises with the {:.0f} GB/s at which this device sums "
        "a large tensor, up to its {}. Each tensor counts once, and the operations are those of "
        "the direct method. A pass can lie above the roof if it uses Winograd or the FFT, or if "
        "its tensors stay in a cache. Point at a dot for its name.</p>\n"
        "{}<section>{}</section>\n",
        type, roofs.bytes_per_second / 1e9, format_throughput(roofs.flops, 1), pass_shares(members),
        draw_roofline(roofs, members));
  }
  return html;
}

}  // namespace

std::string make_page(const DeviceInfo& device, const std::vector<Measurement>& measurements,
                      const std::vector<Omission>& left_out) {
  std::vector<Measurement> timed = measurements;
  std::erase_if(timed, [](const Measurement& one) { return one.seconds() <= 0; });
  std::string details;
  for (const auto& [label, value] : device.details)
    details += fmt::format("{}{}: {}", details.empty() ? "" : "; ", label, value);
  std::string html = fmt::format("{}<p>{}: {}<small>{}</small></p>\n", page_head,
                                 to_string(device.device), escaped(device.name), escaped(details));
  const auto failures =
      std::ranges::count_if(measurements, [](const Measurement& one) { return !one.pick.seconds; });
  if (failures > 0)
    html += fmt::format("<p><strong>{} of {} passes failed.</strong></p>\n", failures,
                        measurements.size());
  for (const std::string& line : describe(left_out))
    html += fmt::format("<p><strong>This page has {}.</strong></p>\n", escaped(line));
  if (!timed.empty()) html += time_section(timed) + roofline_section(timed, device.device);
  return html + pick_section(measurements, device.device) + "</html>\n";
}

}  // namespace faltung::cli
