// Softmax with a running maximum, and a warp for each row. A long row is taken in chunks.
#include "common.cuh"

enum Fault { NONE, INF_MINUS_INF, LANES_NOT_RESCALED, CHUNKS_NOT_RESCALED, NAN_SKIPPED, ROWS_ON_GRID_Y };

constexpr int CHUNK = 65536;

struct Running {
  float top, sum;
};

__device__ Running merge(Running a, Running b, bool guarded = true) {
  float top = fmaxf(a.top, b.top), shift = guarded && top == -INFINITY ? 0.0f : top;
  return {top, a.sum * expf(a.top - shift) + b.sum * expf(b.top - shift)};
}

__device__ Running merge_unscaled(Running a, Running b) { return {fmaxf(a.top, b.top), a.sum + b.sum}; }

template <typename T>
__global__ void online_softmax(const T* x, T* y, int d, Fault fault) {
  size_t row = fault == ROWS_ON_GRID_Y ? blockIdx.y : blockIdx.x;
  x += row * d, y += row * d;
  Running all = {-INFINITY, 0.0f};
  for (int start = 0; start < d; start += CHUNK) {
    Running own = {-INFINITY, 0.0f};
    for (int c = start + threadIdx.x; c < d && c < start + CHUNK; c += 32) {
      float value = float(x[c]);
      if (fault == NAN_SKIPPED && !(value > -INFINITY)) continue;  // meant for masked columns
      own = merge(own, {value, 1.0f}, fault != INF_MINUS_INF);
    }
    for (int step = 16; step; step /= 2) {
      Running other = {__shfl_xor_sync(ALL_LANES, own.top, step), __shfl_xor_sync(ALL_LANES, own.sum, step)};
      own = fault == LANES_NOT_RESCALED ? merge_unscaled(own, other) : merge(own, other);
    }
    all = fault == CHUNKS_NOT_RESCALED ? merge_unscaled(all, own) : merge(all, own);
  }
  for (int c = threadIdx.x; c < d; c += 32) y[c] = T(expf(float(x[c]) - all.top) / all.sum);
}
