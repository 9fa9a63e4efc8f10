// The element types, and conversions between them that round once.
// No CUDA header is included: those of the 16-bit floats would add a fifth to the compile time.

#define LK_INLINE __device__ __forceinline__

// From libdevice. As inline PTX, they would keep loop-invariant work inside a loop.
extern "C" __device__ float __nv_half2float(unsigned short);
extern "C" __device__ unsigned short __nv_float2half_rn(float);

namespace lk {

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using int128 = __int128;  // where int64 meets uint64 in a comparison
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;

// These are only stored. Arithmetic happens in bool and float.
struct boolean { uint8 byte; };
struct half { uint16 bits; };
struct bfloat16 { uint16 bits; };
struct float8_e4m3 { uint8 bits; };
struct float8_e5m2 { uint8 bits; };

template <class Real> struct Complex {
  using Part = Real;
  Real real, imag;
  Complex() = default;
  LK_INLINE Complex(Real real, Real imag = 0) : real(real), imag(imag) {}
};

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_16_bit_float = same<T, half> || same<T, bfloat16>;
template <class T> constexpr bool is_fp8 = same<T, float8_e4m3> || same<T, float8_e5m2>;
template <class T> constexpr bool is_float = same<T, float> || same<T, double>;
template <class T> constexpr bool is_complex = same<T, Complex<float>> || same<T, Complex<double>>;

LK_INLINE bool widen(boolean x) { return x.byte != 0; }
LK_INLINE float widen(bfloat16 x) { return __uint_as_float(uint32(x.bits) << 16); }

LK_INLINE float widen(half x) {
#ifdef LABKIT_HOST
  const uint32 sign = uint32(x.bits & 0x8000) << 16, rest = x.bits & 0x7fff;
  if (rest >= 0x7c00) return __uint_as_float(sign | (rest > 0x7c00 ? 0x7fc00000 : 0x7f800000));
  const uint32 magnitude = rest < 0x400 ? __float_as_uint(rest * 0x1p-24f) : (rest << 13) + 0x38000000;
  return __uint_as_float(sign | magnitude);
#else
  return __nv_half2float(x.bits);
#endif
}

LK_INLINE float widen(float8_e5m2 x) { return widen(half{uint16(x.bits << 8)}); }

LK_INLINE float widen(float8_e4m3 x) {
#if defined(LABKIT_HOST) || __CUDA_ARCH__ < 890
  const uint32 sign = (x.bits & 0x80) << 8, rest = x.bits & 0x7f;
  return widen(half{uint16(sign | (rest == 0x7f ? 0x7e00 : rest << 7))}) * 256;  // a half's bias is 8 more
#else
  uint32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16(x.bits)));
  return widen(half{uint16(pair)});
#endif
}

// Drops the low bits, rounding to nearest with ties to even.
LK_INLINE uint32 round_off(uint32 bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

LK_INLINE half to_half(float x) {
#ifdef LABKIT_HOST
  const uint32 sign = __float_as_uint(x) >> 16 & 0x8000, rest = __float_as_uint(x) & 0x7fffffff;
  if (rest >= 0x47800000) return {uint16(sign | (x != x ? 0x7e00 : 0x7c00))};
  if (rest >= 0x38800000) return {uint16(sign | round_off(rest - 0x38000000, 13))};
  // A subnormal: floats next to 0.5 are 2^-24 apart, so the addition does the rounding.
  return {uint16(sign | (__float_as_uint(__uint_as_float(rest) + 0.5f) - __float_as_uint(0.5f)))};
#else
  return {__nv_float2half_rn(x)};
#endif
}

LK_INLINE bfloat16 to_bfloat16(float x) {
#if defined(LABKIT_HOST) || __CUDA_ARCH__ < 800
  return {uint16(x != x ? 0x7fc0 : round_off(__float_as_uint(x), 16))};
#else
  // The paired form runs at full rate; the single one shares the slow unit with exp2 and log2.
  uint32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return {uint16(pair >> 16)};
#endif
}

// The bits of two floats in fp8. e4m3 has no infinity, and saturates at 448. e5m2 overflows to infinity.
template <class To> LK_INLINE uint16 to_fp8_pair(float low, float high) {
#if defined(LABKIT_HOST) || __CUDA_ARCH__ < 890
  constexpr uint32 kFraction = same<To, float8_e4m3> ? 3 : 2, kBias = same<To, float8_e4m3> ? 7 : 15;
  constexpr uint32 kTop = same<To, float8_e4m3> ? 0x7e : 0x7c;
  const auto one = [](float x) {
    const uint32 sign = __float_as_uint(x) >> 24 & 0x80, rest = __float_as_uint(x) & 0x7fffffff;
    const uint32 anchor = (127 + 24 - kBias - kFraction) << 23;  // floats next to it are one subnormal apart
    const uint32 bits = rest >= (128 - kBias) << 23 ? round_off(rest - ((127 - kBias) << 23), 23 - kFraction)
                                                    : __float_as_uint(fabsf(x) + __uint_as_float(anchor)) - anchor;
    return x != x ? 0x7f : sign | (bits < kTop ? bits : kTop);
  };
  return one(low) | one(high) << 8;
#else
  uint16 pair;
  if constexpr (same<To, float8_e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  } else {
    // The instruction can only saturate. Infinity's bits follow those of the largest number.
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair + (fabsf(low) >= 61440 ? 1 : 0) + (fabsf(high) >= 61440 ? 0x100 : 0);
  }
#endif
}

// A float whose last bit says "inexact", so that a second rounding, to fewer bits, acts as the only one.
template <class From> LK_INLINE float round_to_odd(From x) {
  if constexpr (same<From, float> || sizeof(From) <= 2) {
    return float(x);
  } else if constexpr (same<From, double>) {
    const float nearest = float(x);
    if (double(nearest) == x || x != x) return nearest;
    return __uint_as_float((__float_as_uint(nearest) - (fabs(double(nearest)) > fabs(x))) | 1);
  } else {
    // Too long for a double: fold the bits that it would drop into one that it keeps.
    if (sizeof(From) == 8 && fabs(double(x)) >= 0x1p53 && (x & 0x7ff)) x = (x & ~From(0x7ff)) | 0x800;
    return round_to_odd(double(x));
  }
}

template <class To, class From> LK_INLINE To saturate(From x) {
  constexpr bool is_signed = To(-1) < 0;
  constexpr To highest = To(~0ull >> (64 - 8 * sizeof(To) + is_signed)), lowest = To(~highest);
#ifndef LABKIT_HOST
  // The instruction itself saturates, and gives 0 for NaN.
  if constexpr (same<From, float> && (sizeof(To) < 4 || same<To, int32>))
    return To(max(min(__float2int_rz(x), int32(highest)), int32(lowest)));
#endif
  return x != x ? To(0) : x >= From(highest) ? highest : x <= From(lowest) ? lowest : To(x);
}

template <class To, class From> LK_INLINE To convert(From x) {
  if constexpr (same<To, From>) return x;
  else if constexpr (same<From, boolean> || is_16_bit_float<From> || is_fp8<From>) return convert<To>(widen(x));
  else if constexpr (same<To, boolean>) return {convert<bool>(x)};
  else if constexpr (is_complex<From> && same<To, bool>) return x.real != 0 || x.imag != 0;
  else if constexpr (is_complex<From> && is_complex<To>) return To(x.real, x.imag);
  else if constexpr (is_complex<From>) return convert<To>(x.real);
  else if constexpr (is_complex<To>) return To(typename To::Part(x));
  else if constexpr (same<To, half>) return to_half(round_to_odd(x));
  else if constexpr (same<To, bfloat16>) return to_bfloat16(round_to_odd(x));
  else if constexpr (is_fp8<To>) return {uint8(to_fp8_pair<To>(round_to_odd(x), 0))};
  else if constexpr (is_float<From> && !is_float<To> && !same<To, bool>) return saturate<To>(x);
  else return To(x);
}

// Signed overflow is undefined in C++, and small unsigned types are promoted to int. These types wrap.
template <class T> LK_INLINE auto wrapping(T x) {
  if constexpr (is_float<T> || is_complex<T>) return x;
  else if constexpr (sizeof(T) == 8) return uint64(x);
  else return uint32(x);
}

}  // namespace lk
