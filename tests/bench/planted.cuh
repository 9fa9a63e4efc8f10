// out = -x, once at the memory's limit and then slow for one reason each. n is a multiple of 2^17.

__device__ size_t thread() { return blockIdx.x * size_t(blockDim.x) + threadIdx.x; }
__device__ float4 negated(float4 v) { return {-v.x, -v.y, -v.z, -v.w}; }
constexpr float kNever = 12345.f;

__global__ void at_the_limit(const float* x, float* out, size_t n) {
  ((float4*)out)[thread()] = negated(((const float4*)x)[thread()]);
}

__global__ void uncoalesced(const float* x, float* out, size_t n) {
  for (size_t i = thread() * 32; i < thread() * 32 + 32; ++i) out[i] = -x[i];
}

__global__ void reads_twice(const float* x, float* out, size_t n) {
  const float4 own = ((const float4*)x)[thread()], far = ((const float4*)x)[thread() ^ n / 8];
  ((float4*)out)[thread()] = far.x + far.y + far.z + far.w == kNever ? far : negated(own);
}

__global__ void __launch_bounds__(1024, 2) spills(const float* x, float* out, size_t n) {
  const size_t first = blockIdx.x * size_t(128 * 1024) + threadIdx.x;
  float held[128];
#pragma unroll
  for (int i = 0; i < 128; ++i) held[i] = x[first + i * 1024];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 128; ++i) out[first + i * 1024] = -held[i];
}

__global__ void few_blocks(const float* x, float* out, size_t n) {
  for (size_t i = thread(); i < n / 4; i += gridDim.x * blockDim.x)
    ((float4*)out)[i] = negated(((const float4*)x)[i]);
}

__global__ void arithmetic(const float* x, float* out, size_t n) {
  const float own = x[thread()];
  float busy = own;
#pragma unroll
  for (int i = 0; i < 300; ++i) busy = fmaf(busy, 0.5f, own);
  out[thread()] = busy == kNever ? busy : -own;
}

__global__ void bank_conflicts(const float* x, float* out, size_t n) {
  __shared__ volatile float tile[256 * 32];
  tile[threadIdx.x * 32] = x[thread()];
  out[thread()] = -tile[threadIdx.x * 32];
}
