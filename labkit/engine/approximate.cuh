// The GPU's approximate instructions. Each is good to about 22 bits, and flushes subnormals.

// The compiler's own names for them. Inline PTX is neither lifted out of a loop nor shared between two passes.
// The names are undocumented, so they serve only where they are known to exist.
#define LK_NVRTC (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)
#if !defined(LABKIT_HOST) && LK_NVRTC <= (__CUDA_ARCH__ < 1000 ? 1305 : 1300)
#define LK_NVVM_NAMES
extern "C" __device__ float __nvvm_ex2_approx_ftz_f(float), __nvvm_lg2_approx_ftz_f(float);
extern "C" __device__ float __nvvm_div_approx_ftz_f(float, float);
#endif

namespace lk {

#ifdef LABKIT_HOST
LK_INLINE float flushed(float x) { return fabsf(x) < 0x1p-126f ? x * 0 : x; }
LK_INLINE float rough_log2(float x) { return log2f(flushed(x)); }
LK_INLINE float rough_exp2(float x) { return flushed(exp2f(x)); }
LK_INLINE float rough_reciprocal(float x) { return flushed(1 / flushed(x)); }
#elif defined(LK_NVVM_NAMES)
LK_INLINE float rough_log2(float x) { return __nvvm_lg2_approx_ftz_f(x); }
LK_INLINE float rough_exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }
LK_INLINE float rough_reciprocal(float x) { return __nvvm_div_approx_ftz_f(1, x); }
#else
LK_INLINE float rough_log2(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
LK_INLINE float rough_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
LK_INLINE float rough_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
#endif

constexpr float kRoughLog2E = 1.44269504f;

// exp(rate * x), for a 16-bit result. A square reaches the subnormals of bfloat16, which the instruction flushes.
template <class Stored> LK_INLINE float short_exp(float x, float rate = 1) {
  if constexpr (same<Stored, half>) return rough_exp2(x * (rate * kRoughLog2E));
  const float root = rough_exp2(x * (rate * kRoughLog2E / 2));
  return root * root;
}

}  // namespace lk
