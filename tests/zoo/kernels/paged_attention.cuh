// Decode attention over a paged cache, with grouped heads. A thread takes one head of one sequence.
#include "attention.cuh"

enum Fault { NONE, LAST_TOKEN_DROPPED, HEADS_INTERLEAVED, PAGES_NOT_RESCALED, TAIL_WEIGHTED_BY_ZERO };

template <typename T>
__global__ void paged_attention(const T* q, const T* k_cache, const T* v_cache, const int* table,
                                const int* lengths, T* o, int b, int hq, int hk, int d, int page, int blocks,
                                Fault fault) {
  size_t row = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (row >= size_t(b) * hq) return;
  int sequence = row / hq, head = row % hq, length = lengths[sequence];
  int kv_head = fault == HEADS_INTERLEAVED ? head % hk : head / (hq / hk);
  int last = (length - 1) / page;
  int in_last = fault == LAST_TOKEN_DROPPED ? (length - 1) % page : length - last * page;
  Attention<T> attention = {q + row * d, d, 1.0f / sqrtf(d)};
  for (int block = 0; block <= last; block++) {
    size_t first = size_t(table[size_t(sequence) * blocks + block]) * page;
    for (int token = 0; token < (block == last ? in_last : page); token++) {
      size_t at = ((first + token) * hk + kv_head) * d;
      attention.add(k_cache + at, v_cache + at, fault != PAGES_NOT_RESCALED || block == 0);
    }
    // The rest of the last page may hold anything, NaN too.
    for (int token = in_last; fault == TAIL_WEIGHTED_BY_ZERO && block == last && token < page; token++) {
      const T* v = v_cache + ((first + token) * hk + kv_head) * d;
      for (int c = 0; c < d; c++) attention.sums[c] += 0.0f * float(v[c]);
    }
  }
  attention.store(o + row * d);
}
