// silu(gate) * up, where a row of x is [gate, up]. It moves float4 where a row's addresses allow.
#include "common.cuh"

enum Fault { NONE, ALIGNED_TO_8, UP_NOT_TESTED, TAIL_DROPPED, HALVES_SWAPPED, EXP_OVER_EXP };

__device__ float gated(float gate, float up, Fault fault) {
  if (fault == HALVES_SWAPPED) return up / (1 + expf(-up)) * gate;
  if (fault == EXP_OVER_EXP) return gate * (expf(gate) / (1 + expf(gate))) * up;
  return gate / (1 + expf(-gate)) * up;
}

__global__ void silu_and_mul(const float* x, float* y, int d, Fault fault) {
  const float *gate = x + blockIdx.x * size_t(2) * d, *up = gate + d;
  y += blockIdx.x * size_t(d);
  size_t addresses = size_t(gate) | size_t(y) | (fault == UP_NOT_TESTED ? 0 : size_t(up));
  bool is_aligned = addresses % (fault == ALIGNED_TO_8 ? 8 : 16) == 0;
  int vectors = is_aligned ? d / 4 : 0;
  for (int v = threadIdx.x; v < vectors; v += blockDim.x) {
    float4 g = reinterpret_cast<const float4*>(gate)[v], u = reinterpret_cast<const float4*>(up)[v];
    reinterpret_cast<float4*>(y)[v] = make_float4(gated(g.x, u.x, fault), gated(g.y, u.y, fault),
                                                  gated(g.z, u.z, fault), gated(g.w, u.w, fault));
  }
  int end = fault == TAIL_DROPPED ? d / 4 * 4 : d;
  for (int c = 4 * vectors + threadIdx.x; c < end; c += blockDim.x) y[c] = gated(gate[c], up[c], fault);
}
