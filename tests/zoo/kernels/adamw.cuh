// One step of AdamW, in place.
#include "common.cuh"

enum Fault { NONE, STEP_OFF_BY_ONE, BETA_IN_HALF, EPSILON_INSIDE_ROOT };

template <typename T>
__global__ void adamw(T* p, const T* g, T* m, T* v, int n, float lr, float beta1, float beta2, float eps,
                      float weight_decay, int step, Fault fault) {
  size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (i >= n) return;
  if (fault == STEP_OFF_BY_ONE) step = max(step - 1, 1);
  if (fault == BETA_IN_HALF) beta2 = rounded<__half>(beta2);
  float grad = float(g[i]);
  float mean = beta1 * float(m[i]) + (1.0f - beta1) * grad;
  float square = beta2 * float(v[i]) + (1.0f - beta2) * grad * grad;
  float corrected = square / (1.0f - powf(beta2, step));
  float root = fault == EPSILON_INSIDE_ROOT ? sqrtf(corrected + eps) : sqrtf(corrected) + eps;
  p[i] = T(float(p[i]) * (1.0f - lr * weight_decay) - lr * (mean / (1.0f - powf(beta1, step)) / root));
  m[i] = T(mean);
  v[i] = T(square);
}
