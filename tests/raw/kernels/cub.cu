#include <cfloat>
#include <cub/cub.cuh>
#include <cuda/functional>

struct Moments {  // wider than one shuffle, and not a whole number of them
  int count, sum, squares;
};

struct AddMoments {
  __device__ Moments operator()(Moments a, Moments b) const {
    return {a.count + b.count, a.sum + b.sum, a.squares + b.squares};
  }
};

constexpr int THREADS = 80;
using Floats = cub::BlockReduce<float, THREADS>;

__device__ void reduce_block(const float* x, float* out, int valid) {
  using Pair = cub::KeyValuePair<int, float>;
  using Pairs = cub::BlockReduce<Pair, THREADS>;
  using Wide = cub::BlockReduce<Moments, THREADS, cub::BLOCK_REDUCE_RAKING>;
  __shared__ union {
    Floats::TempStorage floats;
    Pairs::TempStorage pairs;
  } storage;
  int t = threadIdx.x, whole = x[t], next = 0;
  auto store = [&](float result) {
    if (t == 0) out[next++] = result;
    __syncthreads();
  };
  float items[2] = {x[t], 1};
  store(Floats(storage.floats).Sum(x[t]));
  store(Floats(storage.floats).Sum(x[t], valid));
  store(Floats(storage.floats).Sum(items));
  store(Floats(storage.floats).Reduce(x[t], cub::Max()));
  store(Floats(storage.floats).Reduce(x[t], cub::Min(), valid));
  store(Floats(storage.floats).Reduce(x[t], [](float, float later) { return later; }, valid));
  store(Pairs(storage.pairs).Reduce(Pair(t, x[t]), cub::ArgMax()).key);
  store(Pairs(storage.pairs).Reduce({t, x[t]}, cub::ArgMin()).key);
  store(Wide().Reduce(Moments{1, whole, whole * whole}, AddMoments()).squares);
}

__device__ void reduce_warps(const float* x, float* out, int valid) {
  __shared__ cub::WarpReduce<float>::TempStorage warps[2];
  __shared__ cub::WarpReduce<float, 8>::TempStorage eights[8];
  int t = threadIdx.x;
  float sum = cub::WarpReduce<float>(warps[t / 32]).Sum(x[t], valid);
  float top = cub::WarpReduce<float, 8>(eights[t / 8]).Reduce(x[t], cuda::maximum<>());
  if (t % 32 == 0) out[t / 32] = sum;
  if (t % 8 == 0) out[2 + t / 8] = top;
}

// Two mistakes: the result is taken in every thread, and the storage is used again with no barrier.
__device__ void misuse(const float* x, float* out) {
  __shared__ Floats::TempStorage storage;
  out[threadIdx.x] = Floats(storage).Sum(x[threadIdx.x]);
  Floats(storage).Sum(0.0f);
}

// One kernel, since NVRTC takes seconds over CUB's headers.
__global__ void reduce(const float* x, float* out, int how, int valid) {
  if (how == 0) reduce_block(x, out, valid);
  if (how == 1) reduce_warps(x, out, valid);
  if (how == 2) misuse(x, out);
}
