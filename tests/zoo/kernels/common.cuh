#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>

// Each file has an `enum Fault`, whose first member is the fixed kernel. It is an argument, not a template
// parameter, so that one compilation serves the twin and all its faults.

constexpr unsigned ALL_LANES = 0xffffffff;
constexpr float EPS = 1e-5f;

template <typename T>
__device__ float rounded(float value) {
  return float(T(value));
}

template <typename T>
__device__ T warp_sum(T value) {
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

__device__ inline float warp_max(float value) {
  for (int step = 16; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}
