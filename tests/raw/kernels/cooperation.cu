#include <stdint.h>

__global__ void reverse_blocks(const int* x, int* out) {
  static __shared__ int tile[128];
  int first = blockIdx.x * blockDim.x;
  tile[threadIdx.x] = x[first + threadIdx.x];
  __syncthreads();
  out[first + threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x];
}

template <typename T>
__global__ void tree_sum(const T* x, T* total, int64_t n) {
  extern __shared__ __align__(16) unsigned char storage[];
  T* partial = reinterpret_cast<T*>(storage);
  int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  partial[threadIdx.x] = i < n ? x[i] : T(0);
  for (unsigned step = blockDim.x / 2; step; step /= 2) {
    __syncthreads();
    if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
  }
  if (threadIdx.x == 0) atomicAdd(total, partial[0]);
}

__global__ void shuffles(int* out) {
  int t = threadIdx.y * blockDim.x + threadIdx.x;
  int* row = out + 8 * t;
  row[0] = __shfl_sync(~0u, t, 3, 8);
  row[1] = __shfl_up_sync(~0u, t, 2, 16);
  row[2] = __shfl_down_sync(~0u, double(t), 5);
  row[3] = __shfl_xor_sync(~0u, t, 9);
  row[4] = __ballot_sync(~0u, t % 4 == 0);
  row[5] = __any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t < 40);
  row[6] = __syncthreads_count(t % 3 == 0);
  // The two halves of a warp meet separately, in different branches.
  if (t % 32 < 16)
    row[7] = __reduce_add_sync(0x0000FFFFu, t);
  else
    row[7] = __match_any_sync(0xFFFF0000u, t / 8) >> 16;
}

__global__ void atomics(int* cells) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  atomicMax(cells, i);
  atomicMin(cells + 1, -i);
  atomicOr(cells + 2, 1 << i % 8);
  atomicInc(reinterpret_cast<unsigned*>(cells + 3), 6);
  for (int seen = 0, assumed = -1; seen != assumed;) seen = atomicCAS(cells + 4, assumed = seen, seen + 2);
}

__global__ void coordinates(int* out) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, width = gridDim.x * blockDim.x;
  int y = blockIdx.y * blockDim.y + threadIdx.y, height = gridDim.y * blockDim.y;
  int z = blockIdx.z * blockDim.z + threadIdx.z;
  out[(z * height + y) * width + x] += 10000 * z + 100 * y + x;
}

__global__ void early_return(int* out, int n) {
  __shared__ int first;
  if (threadIdx.x >= n) return;
  if (threadIdx.x == n - 1) first = n;
  __syncthreads();
  out[threadIdx.x] = first;
}
