namespace lk {

// PyTorch leaves an integer's division by 0 undefined on a GPU. Here it must not trap, and nor may lowest / -1.
template <class T> LK_INLINE T truncated_quotient(T x, T y) {
  if constexpr (is_float<T>) return trunc(x / y);
  else return y == 0 ? T(0) : y < 0 && y == T(-1) ? T(-wrapping(x)) : T(x / y);
}

template <class T> LK_INLINE T truncated_remainder(T x, T y) {
  if constexpr (is_float<T>) return fmod(x, y);
  else return T(wrapping(x) - wrapping(truncated_quotient(x, y)) * wrapping(y));
}

template <class T> LK_INLINE bool signs_differ(T rest, T y) { return rest != 0 && (rest < 0) != (y < 0); }

template <class T> LK_INLINE T floored_remainder(T x, T y) {
  const T rest = truncated_remainder(x, y);
  return signs_differ(rest, y) ? T(rest + y) : rest;
}

// As in Python, floats go by their remainder: x / y may round up to a whole number.
template <class T> LK_INLINE T floored_quotient(T x, T y) {
  const T rest = truncated_remainder(x, y);
  if constexpr (is_float<T>) return y == 0 ? x / y : rint((x - rest) / y - signs_differ(rest, y));
  else return T(truncated_quotient(x, y) - signs_differ(rest, y));
}

// 1 / y as the compiler computes it, less its slow path: correctly rounded, unless y or the result is subnormal.
LK_INLINE float reciprocal(float y) {
  const float rough = rough_reciprocal(y), error = fmaf(-y, rough, 1);
  return fmaf(rough, fminf(error, 1), rough);  // the error is NaN for 0 and infinity, and fminf drops that
}

// x / y, where many x share y. Once the compiler has hoisted what depends on y alone, it is five instructions and
// no branch. It is correctly rounded, but may be 2 ULP off under 2^-100, and 1 ULP at the edge of overflow.
LK_INLINE float shared_quotient(float x, float y) {
  // A power of two, of y's sign, that brings it near 1: then neither its reciprocal nor the residual leaves the range.
  const uint32 bits = __float_as_uint(y), exponent = min(bits & 0x7f800000, 252u << 23);
  const float scale = __uint_as_float(((253u << 23) - exponent) | (bits & 0x80000000));
  const float divisor = y * scale, inverse = reciprocal(divisor);

  const float dividend = x * scale, first = dividend * inverse, excess = fmaf(divisor, first, -dividend);
  return fabsf(excess) <= 0x1.fffffep127f ? fmaf(-excess, inverse, first) : first;
}

// On a GPU PyTorch multiplies by a number's reciprocal, and on a CPU it divides. A quantiser's scale shows which.
LK_INLINE float quotient_by_number(float x, float y) {
#ifdef LABKIT_HOST
  return x / y;
#else
  return x * reciprocal(y);
#endif
}

// PyTorch's binary cross-entropy stops its logarithms at -100.
template <class T> LK_INLINE T binary_cross_entropy(T x, T target) {
  const T yes = log(x), no = log1p(-x);
  return (target - 1) * (no < -100 ? -100 : no) - target * (yes < -100 ? -100 : yes);
}

}  // namespace lk
