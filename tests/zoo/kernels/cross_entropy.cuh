// Cross-entropy of logits, with a warp for each row.
#include "common.cuh"

enum Fault { NONE, TARGET_IN_8_BITS, TARGET_IN_16_BITS, NO_IGNORE_INDEX, IGNORED_UNWRITTEN, LOG_OF_SOFTMAX };

template <typename T>
__global__ void cross_entropy(const T* logits, const int64_t* targets, T* loss, int classes, Fault fault) {
  logits += blockIdx.x * size_t(classes);
  int64_t target = targets[blockIdx.x];
  if (target == -100 && fault != NO_IGNORE_INDEX) {
    if (threadIdx.x == 0 && fault != IGNORED_UNWRITTEN) loss[blockIdx.x] = T(0.0f);
    return;
  }
  if (target < 0) target = 0;
  if (fault == TARGET_IN_8_BITS) target = uint8_t(target);
  if (fault == TARGET_IN_16_BITS) target = uint16_t(target);

  float top = -INFINITY, sum = 0;
  for (int c = threadIdx.x; c < classes; c += 32) top = fmaxf(top, float(logits[c]));
  top = warp_max(top);
  for (int c = threadIdx.x; c < classes; c += 32) sum += expf(float(logits[c]) - top);
  sum = warp_sum(sum);
  if (threadIdx.x != 0) return;
  float picked = float(logits[target]) - top;
  loss[blockIdx.x] = T(fault == LOG_OF_SOFTMAX ? -logf(expf(picked) / sum) : logf(sum) - picked);
}
