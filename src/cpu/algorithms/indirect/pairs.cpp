// Groups of several channels in bf16. The tables take each pair of channels for a float, and a
// tile of results is summed whole, since it is rounded as it is stored.
#include "cpu/kernels/pairs.hpp"

#include <bit>

#include "cpu/algorithms/indirect/pixel_tables.hpp"
#include "cpu/algorithms/indirect/strips.hpp"

namespace faltung::cpu {
namespace {

// Without the instruction, a pair takes two products and the steps that part it.
constexpr double emulation_cost = 2.4;

class IndirectPairPlan final : public PreparingPlan, private StripLayout {
 public:
  explicit IndirectPairPlan(const StripLayout& layout)
      : StripLayout(layout),
        tables_(correlation, most_taps, task_pixels, joins, team.own),
        piece_(std::min(inputs, std::clamp<Index>(512 / std::max<Index>(most_taps, 1), 1, 32))),
        packed_(team.shared.reserve(filter_floats(), sizeof(float))),
        exponents_(team.shared.reserve(double(groups * strips), 1)) {
    const Index widest = std::max(width_of(0), width_of(strips - 1));
    widened_ = team.own.reserve(double(most_taps * 2 * piece_ * widest), sizeof(float));
  }

  std::size_t workspace_bytes() const override { return team.workspace_bytes(); }
  std::size_t prepared_bytes() const override { return team.shared.bytes(); }

  void prepare(const void* w, void* prepared, void* workspace, Stream /*stream*/) const override {
    const Volume filter = correlation.bind({.w = w}).filter;
    team.for_each_task(groups * strips, workspace, [&](Index number, void* scratch) {
      int least = 255;
      for (Index phase = 0; phase < std::ssize(grids); ++phase) {
        if (grids[phase].taps == 0) continue;
        least = std::min(least,
                         pack(filter, number / strips, phase, number % strips, prepared, scratch));
      }
      exponents_.in(prepared).as<std::uint8_t>()[number] = least;
    });
  }

  void run_prepared(const Tensors& tensors, void* workspace, Stream /*stream*/) const override {
    const Parties parties = correlation.bind(tensors);
    team.for_each_task(tasks(), workspace, [&](Index number, void* scratch) {
      const Share share = share_of(number);
      if (share.pixels.count > 0) run_task(parties, share, tensors, scratch);
    });
  }

 private:
  // Gives the least exponent.
  int pack(const Volume& filter, Index group, Index phase, Index strip, void* prepared,
           void* scratch) const {
    const Index width = width_of(strip);
    const Index taps = grids[phase].taps;
    const Pointer packed = packed_.in(prepared) + strip_offset(group, phase, strip);
    for (Index first = 0; first < inputs; first += piece_) {
      const Index pairs = std::min(piece_, inputs - first);
      const Volume tile =
          packer_.load(filter, strip_window(group, phase, strip, {2 * first, 2 * pairs}),
                       strip_arrangement, widened_.in(scratch));
      const float* from = tile.data.as<float>();
      for (Index row = 0; row < taps * pairs; ++row, from += 2 * width) {
        auto* const to =
            packed.as<std::uint32_t>() + (row / pairs * inputs + first + row % pairs) * width;
        for (Index at = 0; at < width; ++at)
          to[at] = std::bit_cast<std::uint32_t>(from[width + at]) |
                   std::bit_cast<std::uint32_t>(from[at]) >> 16;
      }
    }
    const float* const all = packed.as<float>();
    return pairs_.least_exponent({&all, 1, 1, {0, taps * inputs * width}, nullptr}, 1);
  }

  void run_task(const Parties& parties, const Share& share, const Tensors& tensors,
                void* scratch) const {
    void* const prepared = const_cast<void*>(tensors.w);
    const PixelLister lister{correlation, grids[share.phase], parties, share.group,
                             tables_.zeros()};
    const auto [input, pixels] = tables_.list(lister, share.pixels, scratch);
    const int least =
        pairs_.multiply_natively == nullptr ? 0 : pairs_.least_exponent(input, share.pixels.count);
    const std::uint8_t* const exponents =
        exponents_.in(prepared).as<std::uint8_t>() + share.group * strips;
    const auto filter_of = [&](Index strip) {
      return packed_.in(prepared).as<float>() + strip_offset(share.group, share.phase, strip);
    };
    NextBytes image = keeps_filter() ? image_after(lister, share.pixels) : NextBytes{};
    image.count /= share.strips.count;
    for (Index strip = share.strips.first; strip < share.strips.first + share.strips.count;
         ++strip, image.address += image.count) {
      const auto [first, count] = channels_of({strip, 1});
      // The thread is likely to go on with the strips after these, or with the first.
      const Index next = (strip + 1) % strips;
      const NextBytes filter{reinterpret_cast<std::uintptr_t>(filter_of(next)),
                             lister.grid.taps * inputs * width_of(next) * Index{sizeof(float)}};
      IndirectOutput output{pixels, first, count, nullptr, correlation.epilogue};
      const Index channel = share.group * outputs + first;
      if (parties.bias) output.bias = (parties.bias->data + channel).as<float>();
      output.has_wide_bias = correlation.has_wide_bias;
      if (correlation.has_scale) output.scale = static_cast<const float*>(tensors.scale) + channel;
      const auto multiply =
          stay_normal(least, exponents[strip]) ? pairs_.multiply_natively : pairs_.multiply;
      multiply({input, filter_of(strip), image.count > 0 ? image : filter, output});
    }
    const auto [first, count] = channels_of(share.strips);
    kernels.activate({pixels, first, count, nullptr, correlation.epilogue});
  }

  PairKernels pairs_ = pair_kernels();
  TilePacker packer_{DType::bf16, DType::f32};
  PixelTables tables_;
  // The pairs that are packed at once.
  Index piece_;
  Ledger::Entry packed_;
  // The least of each group's strips.
  Ledger::Entry exponents_;
  Ledger::Entry widened_;
};

}  // namespace

PlanEstimate estimate_indirect_pairs(const Correlation& correlation, int threads) {
  const StripLayout layout(in_pairs(correlation), threads, false);
  const double cost = pair_kernels().multiply_natively == nullptr ? emulation_cost : 1;
  return {cost * layout.cycles(), layout.table_bytes(),
          [layout] { return std::make_shared<IndirectPairPlan>(layout); }};
}

}  // namespace faltung::cpu
