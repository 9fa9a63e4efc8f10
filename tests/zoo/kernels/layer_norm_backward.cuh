// LayerNorm's backward pass, with a warp for each row. Atomics add the rows up in dw and db.
#include "common.cuh"

enum Fault { NONE, NOT_ZEROED, NO_MEAN_TERM, WEIGHT_IN_DW, DB_OF_FIRST_BLOCK };

template <typename T>
__global__ void layer_norm_backward(const T* dy, const T* x, const T* weight, T* dx, float* dw, float* db,
                                    int rows, int d, Fault fault) {
  int lane = threadIdx.x % 32;
  size_t row = blockIdx.x * size_t(blockDim.x / 32) + threadIdx.x / 32;
  if (row >= rows) return;
  dy += row * d, x += row * d, dx += row * d;

  float sum = 0, squares = 0;
  for (int c = lane; c < d; c += 32) sum += float(x[c]);
  float mean = warp_sum(sum) / d;
  for (int c = lane; c < d; c += 32) squares += (float(x[c]) - mean) * (float(x[c]) - mean);
  float rstd = rsqrtf(warp_sum(squares) / d + EPS);

  float plain = 0, projected = 0;
  for (int c = lane; c < d; c += 32) {
    float scaled = float(dy[c]) * float(weight[c]);
    plain += scaled;
    projected += scaled * ((float(x[c]) - mean) * rstd);
  }
  plain = fault == NO_MEAN_TERM ? 0.0f : warp_sum(plain) / d;
  projected = warp_sum(projected) / d;

  for (int c = lane; c < d; c += 32) {
    float normed = (float(x[c]) - mean) * rstd, scaled = float(dy[c]) * float(weight[c]);
    dx[c] = T((scaled - plain - normed * projected) * rstd);
    atomicAdd(dw + c, (fault == WEIGHT_IN_DW ? scaled : float(dy[c])) * normed);
    if (fault != DB_OF_FIRST_BLOCK || blockIdx.x == 0) atomicAdd(db + c, float(dy[c]));
  }
}
