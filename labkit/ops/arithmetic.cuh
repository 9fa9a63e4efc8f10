namespace lk {

template <class T> LK_INLINE auto magnitude(T x) {
  if constexpr (is_complex<T>) return hypot(x.real, x.imag);
  else if constexpr (is_float<T>) return fabs(x);
  else return T(x < T(0) ? -wrapping(x) : wrapping(x));
}

// From sm_90, bfloat16 has correctly rounded instructions of its own. A fused chain then rounds for free.
#if __CUDA_ARCH__ >= 900
#define LK_IN_BFLOAT16(instruction)                                                 \
  if constexpr (same<Stored, bfloat16>) {                                           \
    const uint16 a = __float_as_uint(x) >> 16, b = __float_as_uint(y) >> 16;        \
    bfloat16 result;                                                                \
    asm(instruction ".rn.bf16 %0, %1, %2;" : "=h"(result.bits) : "h"(a), "h"(b));   \
    return result;                                                                  \
  } else
#else
#define LK_IN_BFLOAT16(instruction)
#endif

template <class Stored, class T> LK_INLINE auto sum(T x, T y) { LK_IN_BFLOAT16("add") return wrapping(x) + wrapping(y); }
template <class Stored, class T> LK_INLINE auto difference(T x, T y) { LK_IN_BFLOAT16("sub") return wrapping(x) - wrapping(y); }
template <class Stored, class T> LK_INLINE auto product(T x, T y) { LK_IN_BFLOAT16("mul") return wrapping(x) * wrapping(y); }

// float16 operands leave a float room on all sides, so one Newton step rounds right and no slow path is needed.
template <class Stored, class T> LK_INLINE T quotient(T x, T y) {
  if constexpr (same<Stored, half>) {
    const float inverse = rough_reciprocal(y);
    const float first = x * inverse, residual = fmaf(-y, first, x);  // NaN if an operand is special
    return fabsf(residual) > 0 ? fmaf(residual, inverse, first) : first;
  } else {
    return x / y;
  }
}

}  // namespace lk
