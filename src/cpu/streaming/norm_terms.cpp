// What a norm computes for each channel.
#include <cmath>

#include "cpu/streaming/streaming.hpp"

namespace faltung::cpu {

StreamingPass plan_pass(const NormTable& table) {
  return {0, [table](Addresses addresses, void* /*workspace*/, Stream /*stream*/) {
            const NormTableArguments arguments = arguments_for(table, addresses);
            const NormGeometry& geometry = arguments.geometry;
            for (int at = 0; at < geometry.row(); ++at) {
              const auto read = [&](const Coefficients& of, float fallback) {
                const Index offset = at / geometry.channels * of.image_stride +
                                     at % geometry.channels * of.channel_stride;
                return read_stored(of.data, of.type, offset, fallback);
              };
              const float variance = arguments.variances[at / geometry.group_channels];
              arguments.write(at, 1 / std::sqrt(variance + arguments.epsilon),
                              read(arguments.weight, 1), read(arguments.bias, 0));
            }
          }};
}

StreamingPass plan_pass(const NormGradientTerms& terms) {
  return {0, [terms](Addresses addresses, void* /*workspace*/, Stream /*stream*/) {
            const NormGradientArguments arguments = arguments_for(terms, addresses);
            const int width = arguments.geometry.group_channels;
            for (int first = 0; first < arguments.geometry.row(); first += width) {
              double sum = 0;
              double product = 0;
              for (int at = first; at < first + width; ++at) {
                sum += double{arguments.scales[at]} * arguments.sums[at];
                product += double{arguments.scales[at]} * arguments.products[at];
              }
              for (int at = first; at < first + width; ++at)
                arguments.write_terms(at, sum, product);
            }
            for (int number = 0; number < arguments.parameters; ++number)
              arguments.write_parameters(number);
          }};
}

}  // namespace faltung::cpu
