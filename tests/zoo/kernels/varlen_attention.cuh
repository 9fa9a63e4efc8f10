// Causal attention over packed sequences. A thread takes one head of one token.
#include "attention.cuh"

enum Fault { NONE, EMPTY_SEGMENT_ENDS_SEARCH, MASK_OFF_BY_ONE, SCALE_OF_64 };

template <typename T>
__global__ void varlen_attention(const T* q, const T* k, const T* v, const int* starts, T* o, int t,
                                 int h, int d, Fault fault) {
  size_t row = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (row >= size_t(t) * h) return;
  int token = row / h, head = row % h, segment = 0;
  for (; starts[segment + 1] <= token; segment++) {
    if (fault == EMPTY_SEGMENT_ENDS_SEARCH && starts[segment + 1] == starts[segment]) break;  // as if padding
  }
  int last = fault == MASK_OFF_BY_ONE ? min(token + 1, starts[segment + 1] - 1) : token;
  Attention<T> attention = {q + row * d, d, 1.0f / sqrtf(fault == SCALE_OF_64 ? 64 : d)};
  for (int key = starts[segment]; key <= last; key++) {
    size_t at = (size_t(key) * h + head) * d;
    attention.add(k + at, v + at);
  }
  attention.store(o + row * d);
}
