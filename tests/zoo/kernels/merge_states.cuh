// Merges two partial attention results by their log-sum-exps. An empty state's is -inf.
#include "common.cuh"

enum Fault { NONE, INF_MINUS_INF, NO_MAX, WEIGHTS_IN_HALF };

template <typename T>
__global__ void merge_states(const T* a, const float* lse_a, const T* b, const float* lse_b, T* o, float* lse,
                             int rows, int d, Fault fault) {
  size_t row = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (row >= rows) return;
  float top = fault == NO_MAX ? 0.0f : fmaxf(lse_a[row], lse_b[row]);
  if (top == -INFINITY && fault != INF_MINUS_INF) top = 0.0f;
  float x = expf(lse_a[row] - top), y = expf(lse_b[row] - top), total = x + y;
  lse[row] = top + logf(total);
  if (total != 0.0f) x /= total, y /= total;
  if (fault == WEIGHTS_IN_HALF) x = rounded<__half>(x), y = rounded<__half>(y);
  for (size_t c = row * d; c < (row + 1) * d; c++) o[c] = T(float(a[c]) * x + float(b[c]) * y);
}
