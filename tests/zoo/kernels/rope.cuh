// Rotates the pairs (x[c], x[c + d]) of each row. `y` may be `x`.
#include "common.cuh"

enum Fault { NONE, REREADS, INTERLEAVED, ANGLE_IN_HALF, ONE_PAIR_TOO_MANY };

template <typename T>
__global__ void rope(const T* x, const float* angle, T* y, int rows, int d, Fault fault) {
  size_t pair = blockIdx.x * size_t(blockDim.x) + threadIdx.x, pairs = size_t(rows) * d;
  if (fault == ONE_PAIR_TOO_MANY ? pair > pairs : pair >= pairs) return;
  size_t first = pair / d * 2 * d + pair % d, second = first + d;
  if (fault == INTERLEAVED) first = 2 * pair, second = first + 1;

  float turn = fault == ANGLE_IN_HALF ? rounded<__half>(angle[pair]) : angle[pair];
  float cosine = cosf(turn), sine = sinf(turn), a = float(x[first]), b = float(x[second]);
  y[first] = T(a * cosine - b * sine);
  if (fault == REREADS) a = float(x[first]);
  y[second] = T(a * sine + b * cosine);
}
