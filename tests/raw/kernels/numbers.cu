#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>

template <typename From, typename To>
__global__ void convert(const From* x, To* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = To(x[i]);
}

template <typename T>
__global__ void arithmetic(const T* x, const T* y, T* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  out[i] = x[i] + y[i];
  out[n + i] = __hmul(x[i], y[i]);
  out[2 * n + i] = x[i] < y[i] ? x[i] : __hneg(y[i]);
}

__global__ void pairs(const __half2* x, const __nv_bfloat162* y, float4* out) {
  half2 a = __hfma2(*x, __float2half2_rn(2.0f), __floats2half2_rn(0.5f, 0.25f));
  float2 b = __bfloat1622float2(__hmax2(*y, __bfloat162bfloat162(__float2bfloat16(0.0f))));
  *out = make_float4(__low2float(a), __half2float(a.y), b.x, b.y);
}

__global__ void directed(float x, __half* out) {
  out[0] = __float2half_rn(x);
  out[1] = __float2half_rz(x);
  out[2] = __float2half_rd(x);
  out[3] = __float2half_ru(x);
}

__global__ void intrinsics(float x, unsigned bits, double* out) {
  out[0] = __float2int_rn(x);
  out[1] = __float2int_rd(-x);
  out[2] = __float2int_rz(x * 1e30f);
  out[3] = __popc(bits) + 100 * __clz(bits) + 10000 * __ffs(bits);
  out[4] = __byte_perm(bits, __brev(bits), 0x7701);
  out[5] = fmaxf(-INFINITY, std::isnan(NAN) ? FLT_MAX : 0.0f);
  out[6] = std::conditional_t<std::is_same_v<std::int32_t, int>, int, float>(std::sqrt(x * x));
}
