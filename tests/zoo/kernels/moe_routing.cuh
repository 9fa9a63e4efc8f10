// Softmax, the top k, and their weights renormalised. A thread takes a token. Of equal scores the last wins.
#include "common.cuh"

enum Fault { NONE, REPEATS_ON_TIE, BEST_FROM_ZERO, EPSILON_IN_SUM };

template <typename T>
__global__ void moe_routing(const T* logits, float* weights, int* ids, int n, int experts, int k,
                            Fault fault) {
  size_t row = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (row >= n) return;
  logits += row * experts, weights += row * k, ids += row * k;
  float top = -INFINITY, total = 0.0f, kept = 0.0f;
  for (int e = 0; e < experts; e++) top = fmaxf(top, float(logits[e]));
  for (int e = 0; e < experts; e++) total += expf(float(logits[e]) - top);
  for (int i = 0; i < k; i++) {
    int best = -1;
    float best_score = 0.0f;
    for (int e = experts - 1; e >= 0; e--) {
      float score = expf(float(logits[e]) - top) / total;
      bool is_taken = false;
      for (int j = 0; j < i; j++) is_taken |= ids[j] == e;
      if (is_taken) continue;
      if (score > best_score || (best < 0 && fault != BEST_FROM_ZERO)) best = e, best_score = score;
    }
    ids[i] = best;
    kept += weights[i] = best_score;
  }
  // As when each id is looked up by its score.
  for (int i = 1; i < k && fault == REPEATS_ON_TIE; i++) {
    if (weights[i] == weights[i - 1]) ids[i] = ids[i - 1];
  }
  for (int i = 0; i < k; i++) weights[i] /= fault == EPSILON_IN_SUM ? kept + 1e-6f : kept;
}
