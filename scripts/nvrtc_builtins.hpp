// The names that NVRTC has built in, declared so that clang-tidy can read device code.
#pragma once

// NOLINTBEGIN
#define __forceinline__ inline
#define __shared__ static

struct Dimensions {
  unsigned x, y, z;
};
extern const Dimensions threadIdx, blockIdx, blockDim, gridDim;

float __uint_as_float(unsigned);
float erfc(float);
double erfc(double);
float exp(float);
double exp(double);
// NOLINTEND
