// The compiler's own name for ex2.approx.ftz. As inline PTX, it would keep all that follows it inside a loop.
extern "C" __device__ float __nvvm_ex2_approx_ftz_f(float);

namespace lk {

// Signed overflow is undefined in C++, and small unsigned types are promoted to int. These types wrap.
template <class T> LK_INLINE auto wrapping(T x) {
  if constexpr (is_float<T> || is_complex<T>) return x;
  else if constexpr (sizeof(T) == 8) return uint64(x);
  else return uint32(x);
}

template <class T> LK_INLINE auto magnitude(T x) {
  if constexpr (is_complex<T>) return hypot(x.real, x.imag);
  else if constexpr (is_float<T>) return fabs(x);
  else return T(x < T(0) ? -wrapping(x) : wrapping(x));
}

template <class T> LK_INLINE T integer_power(T x, T y) {
  if (y < 0) return x == 1 || x == T(-1) ? (y & 1 ? x : T(1)) : T(0);
  auto result = wrapping(T(1));
  for (auto square = wrapping(x), rest = wrapping(y); rest; rest >>= 1, square *= square)
    if (rest & 1) result *= square;
  return T(result);
}

LK_INLINE float rough_log2(float x) {
#ifdef LABKIT_HOST
  return log2f(x);
#else
  return __log2f(x);
#endif
}

// One instruction on a GPU, if subnormal results may be flushed: as a float16, every one of them is zero.
template <class Stored> LK_INLINE float rough_exp2(float x) {
#ifdef LABKIT_HOST
  return exp2f(x);
#else
  return same<Stored, half> ? __nvvm_ex2_approx_ftz_f(x) : exp2f(x);
#endif
}

// exp2(y * log2 |x|), within 1 ULP of a 16-bit result at a quarter of powf's instructions.
// Most of the work depends on x alone or on y alone, so it is done once for an operand that is broadcast.
template <class Stored> LK_INLINE float short_power(float x, float y) {
  // The hardware's log2 has an absolute error of 2^-22: too much next to 1, where two terms of the series do better.
  const float offset = fabsf(x) - 1;
  const float series = offset * fmaf(offset, -0.72134752f, 1.44269504f), rough = rough_log2(fabsf(x));
  const float log_of_size = fabsf(offset) < 0x1p-7f ? series : rough;
  const float log_for_roots = x < 0 && x >= -0x1.fffffep127f ? __uint_as_float(0x7fc00000) : log_of_size;

  // Adding 2^23 leaves the integer part in the low bits. Every 16-bit float past 2^12 is even.
  const float size = fabsf(y) > 0x1p12f ? 0x1p12f : fabsf(y), shifted = size + 0x1p23f;
  const bool whole = shifted - 0x1p23f == size;
  const uint32 odd = whole ? __float_as_uint(shifted) << 31 : 0;

  const float log = whole ? log_of_size : log_for_roots;
  const float result = rough_exp2<Stored>((log == 0) | (y == 0) ? 0 : y * log);  // 1 even against NaN
  return __uint_as_float(__float_as_uint(result) | (odd & __float_as_uint(x)));
}

template <class T> LK_INLINE T long_power(T x, T y) {
#ifdef LABKIT_HOST
  if (x == 1 || y == 0) return 1;  // glibc spares only quiet NaNs
#endif
  return pow(x, y);
}

template <class Stored, class T> LK_INLINE T raise(T x, T y) {
  if constexpr (is_16_bit_float<Stored>) return short_power<Stored>(x, y);
  else if constexpr (is_float<T>) return long_power(x, y);
  else return integer_power(x, y);
}

}  // namespace lk
