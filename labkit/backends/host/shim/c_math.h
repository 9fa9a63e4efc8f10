// The C maths library with CUDA's float overloads. <cmath> alone would triple a kernel's compile time.
#pragma once

// The templates take integer and mixed arguments, which compute in double.
#define LABKIT_UNARY(Double, Float, name)                 \
  extern "C" Double name(double) noexcept;                \
  extern "C" Float name##f(float) noexcept;               \
  inline Float name(float x) { return name##f(x); }       \
  template <class T, class = decltype(T() % 1)>           \
  inline Double name(T x) { return name(double(x)); }
#define LABKIT_REAL(name) LABKIT_UNARY(double, float, name)
#define LABKIT_BINARY(name)                                     \
  extern "C" double name(double, double) noexcept;              \
  extern "C" float name##f(float, float) noexcept;              \
  inline float name(float x, float y) { return name##f(x, y); } \
  template <class X, class Y, class = decltype(+X() + +Y())>    \
  inline double name(X x, Y y) { return name(double(x), double(y)); }
#define LABKIT_WITH(name, Second)                   \
  extern "C" double name(double, Second) noexcept;  \
  extern "C" float name##f(float, Second) noexcept; \
  inline float name(float x, Second y) { return name##f(x, y); }
#define LABKIT_TEST(name)                                   \
  inline bool name(float x) { return __builtin_##name(x); } \
  inline bool name(double x) { return __builtin_##name(x); }

LABKIT_REAL(fabs) LABKIT_REAL(sqrt) LABKIT_REAL(cbrt)
LABKIT_REAL(exp) LABKIT_REAL(exp2) LABKIT_REAL(exp10) LABKIT_REAL(expm1)
LABKIT_REAL(log) LABKIT_REAL(log2) LABKIT_REAL(log10) LABKIT_REAL(log1p) LABKIT_REAL(logb)
LABKIT_REAL(sin) LABKIT_REAL(cos) LABKIT_REAL(tan) LABKIT_REAL(asin) LABKIT_REAL(acos) LABKIT_REAL(atan)
LABKIT_REAL(sinh) LABKIT_REAL(cosh) LABKIT_REAL(tanh) LABKIT_REAL(asinh) LABKIT_REAL(acosh) LABKIT_REAL(atanh)
LABKIT_REAL(erf) LABKIT_REAL(erfc) LABKIT_REAL(lgamma) LABKIT_REAL(tgamma)
LABKIT_REAL(floor) LABKIT_REAL(ceil) LABKIT_REAL(trunc) LABKIT_REAL(round) LABKIT_REAL(rint) LABKIT_REAL(nearbyint)
LABKIT_UNARY(int, int, ilogb) LABKIT_UNARY(long, long, lrint) LABKIT_UNARY(long, long, lround)
LABKIT_UNARY(long long, long long, llrint) LABKIT_UNARY(long long, long long, llround)
LABKIT_BINARY(pow) LABKIT_BINARY(hypot) LABKIT_BINARY(atan2) LABKIT_BINARY(fmod) LABKIT_BINARY(remainder)
LABKIT_BINARY(fmin) LABKIT_BINARY(fmax) LABKIT_BINARY(fdim) LABKIT_BINARY(copysign) LABKIT_BINARY(nextafter)
LABKIT_WITH(scalbn, int) LABKIT_WITH(ldexp, int) LABKIT_WITH(frexp, int*)
LABKIT_TEST(isnan) LABKIT_TEST(isinf) LABKIT_TEST(isfinite) LABKIT_TEST(signbit)

#undef LABKIT_UNARY
#undef LABKIT_REAL
#undef LABKIT_BINARY
#undef LABKIT_WITH
#undef LABKIT_TEST

extern "C" double fma(double, double, double) noexcept;
extern "C" float fmaf(float, float, float) noexcept;
extern "C" double modf(double, double*) noexcept;
extern "C" float modff(float, float*) noexcept;
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(double(x)); }
inline float rsqrt(float x) { return rsqrtf(x); }

inline int abs(int x) { return x < 0 ? -x : x; }
inline long abs(long x) { return x < 0 ? -x : x; }
inline long long abs(long long x) { return x < 0 ? -x : x; }
inline float abs(float x) { return fabsf(x); }
inline double abs(double x) { return fabs(x); }

inline float min(float x, float y) { return fminf(x, y); }
inline float max(float x, float y) { return fmaxf(x, y); }
inline double min(double x, double y) { return fmin(x, y); }
inline double max(double x, double y) { return fmax(x, y); }
template <class X, class Y, class Common = decltype(+X() + +Y())>
inline Common min(X x, Y y) { return Common(x) < Common(y) ? Common(x) : Common(y); }
template <class X, class Y, class Common = decltype(+X() + +Y())>
inline Common max(X x, Y y) { return Common(x) > Common(y) ? Common(x) : Common(y); }

extern "C" void* memcpy(void*, const void*, __SIZE_TYPE__) noexcept;
extern "C" void* memset(void*, int, __SIZE_TYPE__) noexcept;
