// c = a @ b with no bounds tests, for sizes that are multiples of the tile. Two buffers take turns.
#include "common.cuh"

enum Fault { NONE, ODD_TILE_DROPPED, ADDS_TO_OUT, NARROW_BETWEEN_TILES };

constexpr int TILE = 8;

template <typename T>
__global__ void whole_tile_matmul(const T* a, const T* b, T* c, int k, int n, Fault fault) {
  __shared__ float a_tiles[2][TILE][TILE], b_tiles[2][TILE][TILE];
  int ty = threadIdx.y, tx = threadIdx.x, tiles = k / TILE;
  size_t row = blockIdx.x / (n / TILE) * TILE + ty, column = blockIdx.x % (n / TILE) * TILE + tx;
  if (fault == ODD_TILE_DROPPED) tiles -= tiles % 2;  // as when the loop is unrolled by two

  float sum = fault == ADDS_TO_OUT ? float(c[row * n + column]) : 0.0f;
  for (int tile = 0; tile < tiles; ++tile) {
    int turn = tile % 2;
    a_tiles[turn][ty][tx] = float(a[row * k + tile * TILE + tx]);
    b_tiles[turn][ty][tx] = float(b[size_t(tile * TILE + ty) * n + column]);
    __syncthreads();  // the next one protects this buffer until its next turn
    for (int at = 0; at < TILE; ++at) sum += a_tiles[turn][ty][at] * b_tiles[turn][at][tx];
    if (fault == NARROW_BETWEEN_TILES) sum = rounded<T>(sum);
  }
  c[row * n + column] = T(sum);
}
