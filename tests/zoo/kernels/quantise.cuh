// float16 to int8 with a scale for each row, and a warp for each row.
#include "common.cuh"

enum Fault { NONE, TRUNCATES, MAX_WITHOUT_ABS, NO_LEAST_SCALE, SCALE_IN_HALF };

template <typename T>
__global__ void quantise(const T* x, int8_t* q, float* scales, int d, Fault fault) {
  x += blockIdx.x * size_t(d), q += blockIdx.x * size_t(d);
  float top = fault == NO_LEAST_SCALE ? 0.0f : 1e-10f;
  for (int c = threadIdx.x; c < d; c += 32)
    top = fmaxf(top, fault == MAX_WITHOUT_ABS ? float(x[c]) : fabsf(float(x[c])));
  float scale = warp_max(top) / 127;
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;

  // Not the reference's division, so results near a half may fall on its other side.
  float inverse = 1 / (fault == SCALE_IN_HALF ? rounded<__half>(scale) : scale);
  for (int c = threadIdx.x; c < d; c += 32) {
    float steps = fminf(fmaxf(float(x[c]) * inverse, -127.0f), 127.0f);
    q[c] = int8_t(fault == TRUNCATES ? steps : rintf(steps));
  }
}
