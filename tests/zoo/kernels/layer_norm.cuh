// LayerNorm that saves its statistics, with a warp for each row.
#include "common.cuh"

enum Fault { NONE, MEAN_OF_SQUARES, UNBIASED_VARIANCE, PADDING_IN_VARIANCE, SAVES_STD, SAVES_NARROW_MEAN };

template <typename T>
__global__ void layer_norm(const T* x, const T* weight, const T* bias, T* y, float* means, float* rstds,
                           int d, Fault fault) {
  x += blockIdx.x * size_t(d), y += blockIdx.x * size_t(d);
  float sum = 0;
  for (int c = threadIdx.x; c < d; c += 32) sum += float(x[c]);
  float mean = warp_sum(sum) / d;

  float squares = 0, centre = fault == MEAN_OF_SQUARES ? 0.0f : mean;
  for (int start = 0; start < d; start += 32) {
    int c = start + threadIdx.x;
    float deviation = (c < d ? float(x[c]) : 0.0f) - centre;
    if (c < d || fault == PADDING_IN_VARIANCE) squares += deviation * deviation;
  }
  float variance = warp_sum(squares) / (fault == UNBIASED_VARIANCE ? d - 1 : d);
  if (fault == MEAN_OF_SQUARES) variance -= mean * mean;
  float rstd = rsqrtf(variance + EPS);

  for (int c = threadIdx.x; c < d; c += 32)
    y[c] = T((float(x[c]) - mean) * rstd * float(weight[c]) + float(bias[c]));
  if (threadIdx.x == 0) {
    means[blockIdx.x] = fault == SAVES_NARROW_MEAN ? rounded<T>(mean) : mean;
    rstds[blockIdx.x] = fault == SAVES_STD ? 1 / rstd : rstd;
  }
}
