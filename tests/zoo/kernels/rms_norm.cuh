// RMSNorm with CUB, and a block for each row.
#include <cub/block/block_reduce.cuh>

#include "common.cuh"

enum Fault {
  NONE,
  SQUARES_IN_HALF,
  NO_EPSILON,
  EPSILON_OUTSIDE_ROOT,
  OTHER_EPSILON,
  ROUNDS_BEFORE_WEIGHT,
  SUM_NOT_BROADCAST,
};

constexpr int THREADS = 64;

template <typename T>
__global__ void rms_norm(const T* x, const T* weight, T* y, int d, Fault fault) {
  using Reduce = cub::BlockReduce<float, THREADS>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ float total;
  x += blockIdx.x * size_t(d), y += blockIdx.x * size_t(d);

  float squares = 0;
  for (int c = threadIdx.x; c < d; c += THREADS) {
    float square = float(x[c]) * float(x[c]);
    squares += fault == SQUARES_IN_HALF ? rounded<__half>(square) : square;
  }
  squares = Reduce(storage).Sum(squares);
  if (threadIdx.x == 0) total = squares;
  __syncthreads();

  float mean = (fault == SUM_NOT_BROADCAST ? squares : total) / d;
  float eps = fault == NO_EPSILON ? 0.0f : fault == OTHER_EPSILON ? 1e-6f : EPS;
  float scale = fault == EPSILON_OUTSIDE_ROOT ? 1 / (sqrtf(mean) + eps) : rsqrtf(mean + eps);
  for (int c = threadIdx.x; c < d; c += THREADS) {
    float normed = float(x[c]) * scale;
    y[c] = T((fault == ROUNDS_BEFORE_WEIGHT ? rounded<T>(normed) : normed) * float(weight[c]));
  }
}
