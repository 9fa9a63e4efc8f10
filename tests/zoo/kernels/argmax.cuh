// The place of each row's maximum, by NumPy's rules: the first NaN, else the first of the largest.
#include "common.cuh"

enum Fault { NONE, STEPS_OVER_NAN, TIES_BY_LANE, BEST_FROM_ZERO, INDEX_IN_16_BITS, COMPARES_IN_HALF };

struct Best {
  float value;
  int index;  // -1 until a column has been seen
};

__device__ bool beats(Best a, Best b, bool breaks_ties) {
  if (a.index < 0 || b.index < 0) return a.index >= 0;
  bool a_nan = a.value != a.value, b_nan = b.value != b.value;
  if (a.value == b.value || (a_nan && b_nan)) return breaks_ties && a.index < b.index;
  return a_nan || a.value > b.value;
}

template <typename T>
__global__ void argmax(const T* x, int64_t* place, int d, Fault fault) {
  x += blockIdx.x * size_t(d);
  Best best = {0.0f, fault == BEST_FROM_ZERO ? 0 : -1};
  for (int c = threadIdx.x; c < d; c += 32) {
    Best next = {fault == COMPARES_IN_HALF ? rounded<__half>(float(x[c])) : float(x[c]), c};
    if (fault == STEPS_OVER_NAN) next.value = fmaxf(next.value, -INFINITY);
    if (beats(next, best, true)) best = next;
  }
  for (int step = 16; step; step /= 2) {
    Best other = {__shfl_down_sync(ALL_LANES, best.value, step),
                  __shfl_down_sync(ALL_LANES, best.index, step)};
    if (beats(other, best, fault != TIES_BY_LANE)) best = other;
  }
  if (threadIdx.x == 0) place[blockIdx.x] = fault == INDEX_IN_16_BITS ? uint16_t(best.index) : best.index;
}
