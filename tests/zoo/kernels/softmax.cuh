// Softmax in three passes, with a block for each row.
#include "common.cuh"

enum Fault {
  NONE,
  MAX_FROM_ZERO,
  MAX_FROM_MASK_VALUE,
  NO_MAX,
  HALF_ACCUMULATOR,
  FIRST_8192_COLUMNS,
  OFFSET_IN_32_BITS,
  SHARED_REUSED,
  SHARED_UNWRITTEN,
};

template <bool MAX>
__device__ float block_reduce(float value, float* partials, Fault fault) {
  int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  value = MAX ? warp_max(value) : warp_sum(value);
  if (lane == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  value = lane < warps || fault == SHARED_UNWRITTEN ? partials[lane] : MAX ? -INFINITY : 0.0f;
  if (fault != SHARED_REUSED) __syncthreads();
  return MAX ? warp_max(value) : warp_sum(value);
}

template <typename T>
__global__ void softmax(const T* x, T* y, int d, Fault fault) {
  __shared__ float partials[32];
  size_t offset = fault == OFFSET_IN_32_BITS ? blockIdx.x * unsigned(d) : blockIdx.x * size_t(d);
  x += offset, y += offset;
  if (fault == FIRST_8192_COLUMNS && d > 8192) d = 8192;

  float top = fault == MAX_FROM_ZERO ? 0.0f : fault == MAX_FROM_MASK_VALUE ? -1e4f : -INFINITY;
  for (int c = threadIdx.x; c < d; c += blockDim.x) top = fmaxf(top, float(x[c]));
  top = fault == NO_MAX ? 0.0f : block_reduce<true>(top, partials, fault);

  float sum = 0;
  for (int c = threadIdx.x; c < d; c += blockDim.x) {
    sum += expf(float(x[c]) - top);
    if (fault == HALF_ACCUMULATOR) sum = rounded<__half>(sum);
  }
  sum = block_reduce<false>(sum, partials, fault);
  for (int c = threadIdx.x; c < d; c += blockDim.x) y[c] = T(expf(float(x[c]) - top) / sum);
}
