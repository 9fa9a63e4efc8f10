// CUDA's scalar intrinsics and atomics. The approximate ones, such as __expf, are accurate here.
#pragma once

#define __builtin_assume(condition) void()

// Memory. One CPU thread runs the grid, so there is no cache to steer, and only the race detector heeds a fence.

inline void __threadfence() { labkit::fence(true); }
inline void __threadfence_block() { labkit::fence(false); }
inline void __threadfence_system() { labkit::fence(true); }
inline void __nanosleep(unsigned) {}

#define LABKIT_LOAD(name) \
  template <class T>      \
  inline T name(const T* address) { return *address; }
#define LABKIT_STORE(name) \
  template <class T>       \
  inline void name(T* address, typename labkit::Same<T>::type value) { *address = value; }
LABKIT_LOAD(__ldg) LABKIT_LOAD(__ldca) LABKIT_LOAD(__ldcg) LABKIT_LOAD(__ldcs) LABKIT_LOAD(__ldlu) LABKIT_LOAD(__ldcv)
LABKIT_STORE(__stwb) LABKIT_STORE(__stcg) LABKIT_STORE(__stcs) LABKIT_STORE(__stwt)
#undef LABKIT_LOAD
#undef LABKIT_STORE

#define LABKIT_ATOMIC(name, updated, ...)                           \
  template <class T>                                                \
  inline T name(T* address, typename labkit::Same<T>::type value) { \
    labkit::Atomic atomic(address, sizeof(T), ##__VA_ARGS__);       \
    T old = *address;                                               \
    *address = updated;                                             \
    return old;                                                     \
  }
LABKIT_ATOMIC(atomicSub, old - value)
LABKIT_ATOMIC(atomicExch, value, /*is_exchange=*/true)
LABKIT_ATOMIC(atomicMin, value < old ? value : old)
LABKIT_ATOMIC(atomicMax, value > old ? value : old)
LABKIT_ATOMIC(atomicAnd, old & value)
LABKIT_ATOMIC(atomicOr, old | value)
LABKIT_ATOMIC(atomicXor, old ^ value)
LABKIT_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
LABKIT_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
#undef LABKIT_ATOMIC

template <class T>
inline T atomicCAS(T* address, typename labkit::Same<T>::type expected, typename labkit::Same<T>::type value) {
  labkit::Atomic atomic(address, sizeof(T), /*is_exchange=*/true);
  T old = *address;
  if (old == expected) *address = value;
  return old;
}

// Integers.

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __mulhi(int a, int b) { return static_cast<long long>(a) * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return static_cast<__int128>(a) * b >> 64; }
inline long long llabs(long long x) { return abs(x); }

inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}

namespace labkit {
inline unsigned long long join(unsigned low, unsigned high) { return (high + 0ull) << 32 | low; }
}  // namespace labkit

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return labkit::join(low, high) << by % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return labkit::join(low, high) >> by % 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (labkit::join(low, high) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

// Floats. The C library exports names such as __expf itself, so these must stay local to the kernel.

static inline float __expf(float x) { return expf(x); }
static inline float __exp10f(float x) { return exp10f(x); }
static inline float __logf(float x) { return logf(x); }
static inline float __log2f(float x) { return log2f(x); }
static inline float __log10f(float x) { return log10f(x); }
static inline float __sinf(float x) { return sinf(x); }
static inline float __cosf(float x) { return cosf(x); }
static inline float __tanf(float x) { return tanf(x); }
static inline float __tanhf(float x) { return tanhf(x); }
static inline float __powf(float x, float y) { return exp2f(y * log2f(x)); }  // NaN for x < 0, as on a GPU
static inline void __sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
extern "C" void sincosf(float, float*, float*) noexcept;
extern "C" void sincos(double, double*, double*) noexcept;

// A product with the reciprocal, which vanishes for a huge divisor: a GPU's two faults.
inline float __fdividef(float x, float y) { return x * (fabsf(y) > 0x1p126f ? copysignf(0, y) : 1 / y); }
inline float fdividef(float x, float y) { return x / y; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float normcdff(float x) { return erfc(-0.70710678118654752440 * x) / 2; }

inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline double __dadd_rn(double x, double y) { return x + y; }
inline double __dsub_rn(double x, double y) { return x - y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline double __ddiv_rn(double x, double y) { return x / y; }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
inline double __drcp_rn(double x) { return 1 / x; }
inline double __dsqrt_rn(double x) { return sqrt(x); }

// Conversions. To an integer they saturate.

namespace labkit {
template <class Integer>
inline Integer saturate(double whole) {
  constexpr bool is_signed = Integer(-1) < 0;
  constexpr Integer highest = ~0ull >> (64 - 8 * sizeof(Integer) + is_signed), lowest = ~highest;
  if (isnan(whole)) return sizeof(Integer) == 8 ? Integer(1ull << 63) : 0;
  return whole <= double(lowest) ? lowest : whole >= double(highest) ? highest : Integer(whole);
}
}  // namespace labkit

#define LABKIT_CONVERT(Real, name, Integer)                                                    \
  inline Integer __##Real##2##name##_rn(Real x) { return labkit::saturate<Integer>(rint(x)); }  \
  inline Integer __##Real##2##name##_rz(Real x) { return labkit::saturate<Integer>(trunc(x)); } \
  inline Integer __##Real##2##name##_rd(Real x) { return labkit::saturate<Integer>(floor(x)); } \
  inline Integer __##Real##2##name##_ru(Real x) { return labkit::saturate<Integer>(ceil(x)); }  \
  inline Real __##name##2##Real##_rn(Integer x) { return x; }
LABKIT_CONVERT(float, int, int) LABKIT_CONVERT(float, uint, unsigned)
LABKIT_CONVERT(float, ll, long long) LABKIT_CONVERT(float, ull, unsigned long long)
LABKIT_CONVERT(double, int, int) LABKIT_CONVERT(double, uint, unsigned)
LABKIT_CONVERT(double, ll, long long) LABKIT_CONVERT(double, ull, unsigned long long)
#undef LABKIT_CONVERT

inline float __double2float_rn(double x) { return x; }
