// add, after which the last block idles for `delay` dependent steps: a slowdown that can be set to any size.
__global__ void add_then_idle(const float4* x, const float4* y, float4* out, int vectors, int delay) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= vectors) return;
  const float4 a = x[i], b = y[i];
  float4 sum = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  if (blockIdx.x == gridDim.x - 1) {
#pragma unroll 1
    for (int step = 0; step < delay; ++step) asm volatile("add.f32 %0, %0, 0f80000000;" : "+f"(sum.x));
  }
  out[i] = sum;
}
