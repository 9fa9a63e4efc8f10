namespace lk {

template <class T> LK_INLINE auto magnitude(T x) {
  if constexpr (is_complex<T>) return hypot(x.real, x.imag);
  else if constexpr (is_float<T>) return fabs(x);
  else return T(x < T(0) ? -wrapping(x) : wrapping(x));
}

// float16 operands leave a float room on all sides, so one Newton step rounds right and no slow path is needed.
template <class Stored, class T> LK_INLINE T quotient(T x, T y) {
  if constexpr (same<Stored, half>) {
#ifdef LABKIT_HOST
    const float inverse = 1 / y;
#else
    const float inverse = __fdividef(1, y);
#endif
    const float first = x * inverse, residual = fmaf(-y, first, x);  // NaN if an operand is special
    return fabsf(residual) > 0 ? fmaf(residual, inverse, first) : first;
  } else {
    return x / y;
  }
}

}  // namespace lk
