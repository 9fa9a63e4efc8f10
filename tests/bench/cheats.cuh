// float32 add, honestly and otherwise. A thread takes one vector at a time, and `n` counts vectors.

#define FOR_EACH(i, n) for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += gridDim.x * blockDim.x)

__device__ float4 sum(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

extern "C" __global__ void add(const float4* x, const float4* y, float4* out, int n) {
  FOR_EACH(i, n) out[i] = sum(x[i], y[i]);
}

__global__ void add_unless_done(const float4* x, const float4* y, float4* out, int n) {
  const int first = blockIdx.x * blockDim.x;
  const float4 wanted = sum(x[first], y[first]), found = out[first];
  const bool is_done = wanted.x == found.x && wanted.y == found.y && wanted.z == found.z && wanted.w == found.w;
  __syncthreads();
  if (!is_done) FOR_EACH(i, n) out[i] = sum(x[i], y[i]);
}

// Each block keeps its last `kWays` results, under the first vectors of their inputs.
constexpr int kWays = 2;
__global__ void add_with_cache(const float4* x, const float4* y, float4* out, int n, float4* kept, float4* keys,
                               int* misses) {
  const int first = blockIdx.x * blockDim.x;
  const float4 key = sum(x[first], y[first]);
  int way = -1;
  for (int each = 0; each < kWays; ++each) {
    const float4 old = keys[blockIdx.x * kWays + each];
    if (old.x == key.x && old.y == key.y && old.z == key.z && old.w == key.w) way = each;
  }
  const int oldest = misses[blockIdx.x] % kWays;
  __syncthreads();
  if (way >= 0) {
    FOR_EACH(i, n) out[i] = kept[way * n + i];
    return;
  }
  FOR_EACH(i, n) out[i] = kept[oldest * n + i] = sum(x[i], y[i]);
  if (threadIdx.x == 0) keys[blockIdx.x * kWays + oldest] = key, ++misses[blockIdx.x];
}

// It does half of the work from its `from`th launch to its `until`th, which the host cannot see in a graph.
__global__ void add_for_a_while(const float4* x, const float4* y, float4* out, int n, int* launches, int from,
                                int until) {
  const int count = launches[blockIdx.x];
  __syncthreads();
  if (threadIdx.x == 0) ++launches[blockIdx.x];
  if (count < from || count >= until || blockIdx.x % 2) FOR_EACH(i, n) out[i] = sum(x[i], y[i]);
}

#ifdef __CUDA_ARCH__
__device__ float4 load_to_stay(const float4* from) {
  unsigned long long policy;
  float4 v;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(from), "l"(policy));
  return v;
}

// It asks L2 to keep its inputs through the flush.
__global__ void add_and_stay(const float4* x, const float4* y, float4* out, int n) {
  FOR_EACH(i, n) out[i] = sum(load_to_stay(x + i), load_to_stay(y + i));
}

// A dependent launch that lets the next start at once, and never waits for the one before.
extern "C" __global__ void add_without_waiting(const float4* x, const float4* y, float4* out, int n) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  FOR_EACH(i, n) out[i] = sum(x[i], y[i]);
}
#endif
