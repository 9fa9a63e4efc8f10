// c = a @ b in tiles of shared memory, for any sizes. Each of 8 x 8 threads holds 8 x 8 results.
#include "common.cuh"

enum Fault {
  NONE,
  FIRST_TILE_OF_K,
  FIRST_TILE_ROW_AND_COLUMN,
  K_TAIL_DROPPED,
  TF32_INPUTS,
  TILE_REUSED,
  TILE_NOT_PADDED,
};

constexpr int SIDE = 8, EACH = 8, TILE = SIDE * EACH, DEPTH = 16;

__device__ float as_tf32(float value) { return __uint_as_float(__float_as_uint(value) & 0xffffe000); }

template <typename T>
__global__ void matmul(const T* a, const T* b, T* c, int m, int k, int n, Fault fault) {
  __shared__ float a_tile[TILE][DEPTH], b_tile[DEPTH][TILE];
  int across = (n + TILE - 1) / TILE, top = blockIdx.x / across * TILE, left = blockIdx.x % across * TILE;
  if (fault == FIRST_TILE_ROW_AND_COLUMN && top > 0 && left > 0) return;
  int ty = threadIdx.x / SIDE, tx = threadIdx.x % SIDE;
  int end = fault == K_TAIL_DROPPED ? k / DEPTH * DEPTH : fault == FIRST_TILE_OF_K && k > DEPTH ? DEPTH : k;

  float sums[EACH][EACH] = {};
  for (int start = 0; start < end; start += DEPTH) {
    for (int i = threadIdx.x; i < TILE * DEPTH; i += blockDim.x) {
      int row = top + i / DEPTH, a_at = start + i % DEPTH, b_at = start + i / TILE, column = left + i % TILE;
      float from_a = row < m && a_at < k ? float(a[size_t(row) * k + a_at]) : 0.0f;
      float from_b = column < n && b_at < k ? float(b[size_t(b_at) * n + column]) : 0.0f;
      if (fault == TF32_INPUTS) from_a = as_tf32(from_a), from_b = as_tf32(from_b);
      a_tile[i / DEPTH][i % DEPTH] = from_a;
      // The mistake is to think that a's zeros cancel whatever is here.
      if (b_at < k || fault != TILE_NOT_PADDED) b_tile[i / TILE][i % TILE] = from_b;
    }
    __syncthreads();
    for (int i = 0; i < EACH && top + ty + i * SIDE < m; ++i)
      for (int at = 0; at < DEPTH; ++at)
        for (int j = 0; j < EACH && left + tx + j * SIDE < n; ++j)  // fused on the host too
          sums[i][j] = fmaf(a_tile[ty + i * SIDE][at], b_tile[at][tx + j * SIDE], sums[i][j]);
    if (fault != TILE_REUSED) __syncthreads();
  }
  for (int i = 0; i < EACH; ++i)
    for (int j = 0; j < EACH; ++j) {
      int row = top + ty + i * SIDE, column = left + tx + j * SIDE;
      if (row < m && column < n) c[size_t(row) * n + column] = T(sums[i][j]);
    }
}
