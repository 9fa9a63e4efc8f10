// residual += x, then RMSNorm of the sum, with a warp for each row.
#include "common.cuh"

enum Fault { NONE, RESIDUAL_NOT_STORED, SUM_STORED_IN_X, ADDS_TWICE };

template <typename T>
__global__ void add_rms_norm(T* x, T* residual, const T* weight, T* y, int d, Fault fault) {
  size_t offset = blockIdx.x * size_t(d);
  x += offset, residual += offset, y += offset;
  T* kept = fault == RESIDUAL_NOT_STORED ? y : fault == SUM_STORED_IN_X ? x : residual;

  float squares = 0;
  for (int c = threadIdx.x; c < d; c += 32) {
    float sum = rounded<T>(float(x[c]) + float(residual[c]));
    kept[c] = T(sum);
    squares += sum * sum;
  }
  float scale = rsqrtf(warp_sum(squares) / d + EPS);
  for (int c = threadIdx.x; c < d; c += 32) {
    float sum = fault == ADDS_TWICE ? float(x[c]) + float(residual[c]) : float(kept[c]);
    y[c] = T(sum * scale * float(weight[c]));
  }
}
