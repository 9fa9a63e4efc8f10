// The int64 sum of each row, with a warp for each row. It wraps, as NumPy's does.
#include "common.cuh"

enum Fault { NONE, INT32_ACCUMULATOR, THROUGH_DOUBLE, NO_SIGN_EXTENSION };

template <typename T>
__global__ void integer_sum(const T* x, int64_t* total, int d, Fault fault) {
  x += blockIdx.x * size_t(d);
  unsigned long long sum = 0;
  for (int c = threadIdx.x; c < d; c += 32) {
    long long value = x[c];
    if (fault == THROUGH_DOUBLE) value = (long long)fmin(double(value), 9223372036854774784.0);
    sum += fault == NO_SIGN_EXTENSION ? (long long)unsigned(value) : value;
  }
  long long result = fault == INT32_ACCUMULATOR ? (long long)int(warp_sum(unsigned(sum))) : warp_sum(sum);
  if (threadIdx.x == 0) total[blockIdx.x] = result;
}
