// The names that NVRTC has built in, declared so that clang-tidy can read device code.
#pragma once

// NOLINTBEGIN
#define __forceinline__ inline
#define __noinline__
#define __shared__

struct Dimensions {
  unsigned x, y, z;
};
extern const Dimensions threadIdx, blockIdx, blockDim, gridDim;

float __uint_as_float(unsigned);
unsigned __float_as_uint(float);
double __hiloint2double(int, int);
int __double2loint(double);
int __double2hiint(double);
unsigned __umulhi(unsigned, unsigned);
unsigned __byte_perm(unsigned, unsigned, unsigned);
unsigned long __cvta_generic_to_shared(const void*);
template <class Value>
Value __shfl_xor_sync(unsigned, Value, int);
template <class Value>
Value __shfl_sync(unsigned, Value, int);
unsigned __ballot_sync(unsigned, int);
int __any_sync(unsigned, int);
int __ffs(int);
int __syncthreads_or(int);
void __syncwarp();
unsigned atomicAdd(unsigned*, unsigned);
int atomicMin(int*, int);
double fabs(double);
double fmax(double, double);
double rint(double);
double sqrt(double);
float fabsf(float);
float sqrtf(float);
float rsqrtf(float);
float erfc(float);
double erfc(double);
float exp(float);
double exp(double);
// NOLINTEND
