// The arithmetic of a NormTable and of NormGradientTerms. The host and the device share it.
#pragma once

#include "algorithm/fold_geometry.hpp"
#include "problem/geometry.hpp"

namespace faltung {

struct NormGeometry {
  /// 1 for a batch norm.
  int samples;
  int channels;
  int group_channels;
  /// The values behind each mean.
  double count;

  constexpr int row() const { return samples * channels; }
};

struct NormTableArguments {
  NormGeometry geometry;
  const float* means;
  const float* variances;
  Coefficients weight;
  Coefficients bias;
  float epsilon;
  float* table;

  /// Fills in one column, in the order of NormTable::Row.
  constexpr void write(int at, float inverse_deviation, float own_weight, float own_bias) const {
    const int group = at / geometry.group_channels;
    const float scale = inverse_deviation * own_weight;
    const float unbiased =
        variances[group] * static_cast<float>(geometry.count / (geometry.count - 1));
    const float column[] = {means[group],      scale,   own_bias, own_bias - means[group] * scale,
                            inverse_deviation, unbiased};
    Index place = at;
    for (const float value : column) {
      table[place] = value;
      place += geometry.row();
    }
  }
};

struct NormGradientArguments {
  NormGeometry geometry;
  const float* sums;
  const float* products;
  /// Two rows of the table.
  const float* scales;
  const float* inverse_deviations;
  /// How many of the parameters' gradients there are.
  int parameters;
  float* weight_gradients;
  float* bias_gradients;
  float* x_factors;
  float* constants;

  /// `sum` and `product` are the totals of its group, after the scales.
  constexpr void write_terms(int at, double sum, double product) const {
    const double inverse = inverse_deviations[at];
    x_factors[at] = static_cast<float>(-product * inverse * inverse / geometry.count);
    constants[at] = static_cast<float>(-sum / geometry.count);
  }

  constexpr void write_parameters(int number) const {
    double weight = 0;
    double bias = 0;
    for (int at = number; at < geometry.row(); at += parameters) {
      weight += double{products[at]} * inverse_deviations[at];
      bias += sums[at];
    }
    weight_gradients[number] = static_cast<float>(weight);
    bias_gradients[number] = static_cast<float>(bias);
  }
};

}  // namespace faltung
