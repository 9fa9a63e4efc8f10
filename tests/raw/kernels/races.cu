__device__ float warp_sum(float value) {
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// Each barrier can be left out. The result is in every thread.
template <int WITHOUT>
__device__ float block_sum(float value) {
  __shared__ float partial[32];
  __shared__ float total;
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  value = warp_sum(value);
  if (lane == 0) partial[warp] = value;
  if (WITHOUT != 1) __syncthreads();
  if (warp == 0) {
    value = warp_sum(lane < blockDim.x / 32 ? partial[lane] : 0);
    if (lane == 0) total = value;
  }
  if (WITHOUT != 2) __syncthreads();
  return total;
}

template <int WITHOUT>
__global__ void sum(const float* x, float* out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = block_sum<WITHOUT>(x[i]);
}

// The second sum reuses the shared memory of the first.
__global__ void two_sums(const float* x, float* out, bool barrier) {
  __shared__ float partial[32];
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float total = 0;
  for (int times = 1; times <= 2; ++times) {
    float value = warp_sum(times * x[i]);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    total += warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : 0);
    if (barrier) __syncthreads();
  }
  out[i] = total / 3;
}

__device__ unsigned blocks_done;

// The last block to finish adds the blocks' sums. Without the counter, that is taken to be the last in the grid.
__global__ void grid_sum(const float* x, volatile float* sums, float* out, bool counter) {
  float value = block_sum<0>(x[blockIdx.x * blockDim.x + threadIdx.x]);
  if (threadIdx.x) return;
  sums[blockIdx.x] = value;
  __threadfence();
  unsigned place = counter ? atomicInc(&blocks_done, gridDim.x - 1) : blockIdx.x;
  if (place != gridDim.x - 1) return;
  for (int block = 0; block < gridDim.x; ++block) *out += sums[block];
}

__shared__ float at_file_scope;

template <class T>
__device__ T* in_a_template() {
  __shared__ T cells[3];
  return cells + 2;
}

__global__ void read_then_write(float* out) {
  extern __shared__ float dynamic[];
  __shared__ union { float value; int bits; } local;
  __shared__ float never_written;
  float* cells[] = {&at_file_scope, in_a_template<float>(), dynamic + 1, &local.value};
  for (int i = 0; i < 4; ++i) {
    out[5 * blockIdx.x + i] = *cells[i];
    *cells[i] = 1;
  }
  out[5 * blockIdx.x + 4] = never_written;
}

__global__ void write_shared(int* out, bool is_static, int at) {
  extern __shared__ int words[];
  volatile int* cells = is_static ? in_a_template<int>() : words;
  cells[at] = 1;
  *out = cells[at];
}

__global__ void take_tickets(int* next, int* tickets) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  tickets[block * blockDim.x + threadIdx.x] = atomicAdd(next, 1);
}

__global__ void poll(int* out) {
  __shared__ volatile int flag;
  if (threadIdx.x == 0) flag = 0;
  __syncthreads();
  if (threadIdx.x == 32) flag = 7;
  while (!__all_sync(~0u, flag)) {}
  out[threadIdx.x] = flag;
}
