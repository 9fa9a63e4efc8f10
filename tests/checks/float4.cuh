// Takes four floats at a time, so both arrays must be aligned to 16 bytes.
__global__ void negate(const float* x, float* y, int n) {
  int i = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (i + 4 <= n) {
    float4 v = *reinterpret_cast<const float4*>(x + i);
    *reinterpret_cast<float4*>(y + i) = make_float4(-v.x, -v.y, -v.z, -v.w);
  } else {
    for (; i < n; i++) y[i] = -x[i];
  }
}
