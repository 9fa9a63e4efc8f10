// Copies each token's key and value to its slot in a paged cache. Padding has the slot -1.
#include "common.cuh"

enum Fault { NONE, PADDING_WRITTEN, SLOT_ZERO_IS_PADDING, PAGE_OF_16, FIRST_1024_COLUMNS };

template <typename T>
__global__ void cache_write(const T* k, const T* v, T* k_cache, T* v_cache, const int64_t* slots, int width,
                            int page, Fault fault) {
  int64_t slot = slots[blockIdx.x];
  if (fault == PADDING_WRITTEN && slot < 0) slot = 0;  // clamped, to stay in bounds
  if (slot < (fault == SLOT_ZERO_IS_PADDING ? 1 : 0)) return;
  size_t from = blockIdx.x * size_t(width);
  size_t to = (slot / page * page + slot % (fault == PAGE_OF_16 ? 16 : page)) * width;
  int end = fault == FIRST_1024_COLUMNS ? min(width, 1024) : width;
  for (int c = threadIdx.x; c < end; c += blockDim.x) {
    k_cache[to + c] = k[from + c];
    v_cache[to + c] = v[from + c];
  }
}
