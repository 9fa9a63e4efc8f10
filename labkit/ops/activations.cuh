// silu and gelu are x times a gate. Each gate takes that `factor`, as it must be applied before a tail underflows.
// For a 16-bit result they use the approximate instructions, and keep their relative accuracy in the tails.

namespace lk {

// A constant in twice the digits of T, from two doubles.
template <class T> struct Split {
  T high, low;
  constexpr Split(double head, double tail) : high(T(head)), low(T(head - high + tail)) {}
};

template <class Stored, class T> LK_INLINE T logistic(T x) {
  if constexpr (is_16_bit_float<Stored>) {
    // The divisor is scaled by 2^-15, so that the results which are subnormal in bfloat16 are not flushed.
    return rough_reciprocal(rough_exp2(fmaf(x, -kRoughLog2E, -15)) + 0x1p-15f) * 0x1p-15f;
  } else {
    // The exponent is never positive, so that the least results are subnormal and not 1 / inf.
    const T small = exp(-fabs(x)), above = x < 0 ? small : 1, below = 1 + small;
    if constexpr (same<T, double>) return above / below;
    const T inverse = rough_reciprocal(below), first = above * inverse;  // from 1 to 2, it needs no slow path
    return fma(fma(-below, first, above), inverse, first);
  }
}

template <class Stored, class T> LK_INLINE T logistic(T x, T factor) {
  if constexpr (is_16_bit_float<Stored>) return factor * logistic<Stored>(x);
  const bool is_far = x < -64;  // where it is exp(x), and a subnormal one would have too few digits
  const T product = factor * logistic<Stored>(is_far ? x + 24 : x);
  return is_far ? product * T(3.775134544279098e-11) : product;  // exp(-24)
}

// (1 + tanh(u / 2)) / 2 is logistic(u), which does not cancel. u is sqrt(8 / pi) * (x + 0.044715 x^3).
template <class Stored, class T> LK_INLINE T tanh_gate(T x, T factor) {
  constexpr Split<T> kLinear(1.5957691216057308, -9.96930880911092e-17);
  constexpr Split<T> kCubic(0.07135481627260025, -6.175149918155315e-19);
  const T square = x * x, ratio = fma(kCubic.high, square, kLinear.high), u = x * ratio;
  if constexpr (!is_16_bit_float<Stored>) {
    // In the tail, what u has lost to rounding is the result's relative error: hundreds of ULP.
    constexpr T kHead = 1.595703125, kRest = kLinear.high - kHead + kLinear.low;  // kHead - ratio is exact
    const T of_square = fma(kCubic.high, fma(x, x, -square), kCubic.low * square);
    const T of_ratio = fma(kCubic.high, square, kHead - ratio) + kRest + of_square;
    if (x < 0 && x > -40) factor = fma(factor, fma(x, of_ratio, fma(x, ratio, -u)), factor);
  }
  return logistic<Stored>(u, factor);
}

template <class Stored, class T> LK_INLINE T normal_cdf(T x, T factor) {
  if constexpr (is_16_bit_float<Stored>) {
    // The form of Abramowitz and Stegun's 26.2.17, fitted to within 4e-8 and to 6e-6 of the tail's own size.
    const float t = rough_reciprocal(fmaf(fabsf(x), 0.34375f, 1));
    float sum = fmaf(fmaf(fmaf(0.0434784889f, t, -0.189238787f), t, 0.23502937f), t, -0.00772193633f);
    sum = fmaf(fmaf(fmaf(sum, t, 0.147836596f), t, 0.133256897f), t, 0.137359351f);
    const float tail = sum * t * short_exp<Stored>(x * x, -0.5f);
    return factor * (x < 0 ? tail : 1 - tail);
  } else {
    // erfc(z + lost) is about erfc(z) * (1 - 2 z lost).
    constexpr Split<T> kRoot(0.7071067811865476, -4.833646656726457e-17);
    const T z = -x * kRoot.high, lost = fma(-x, kRoot.low, fma(-x, kRoot.high, -z));
    if (x < 0 && x > -40) factor = fma(factor, -2 * z * lost, factor);
    return factor / 2 * erfc(z);
  }
}

}  // namespace lk
