// The sum over the middle axis of [outer, n, inner], with a warp for each result.
#include "common.cuh"

enum Fault { NONE, AXIS_IGNORED, HALF_ACCUMULATOR, SHUFFLES_FROM_8 };

template <typename T>
__global__ void axis_sum(const T* x, T* total, int n, int inner, Fault fault) {
  if (fault == AXIS_IGNORED) inner = 1;
  x += blockIdx.x / inner * size_t(n) * inner + blockIdx.x % inner;
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += 32) {
    sum += float(x[size_t(i) * inner]);
    if (fault == HALF_ACCUMULATOR) sum = rounded<__half>(sum);
  }
  for (int step = fault == SHUFFLES_FROM_8 ? 8 : 16; step; step /= 2)
    sum += __shfl_down_sync(ALL_LANES, sum, step);
  if (threadIdx.x == 0) total[blockIdx.x] = T(sum);
}
