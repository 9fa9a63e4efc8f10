// Real powers are exp2(y * log2 |x|), with no branch: signed and special inputs take no longer than plain ones.
// Most of the work depends on x alone or on y alone, so it is done once for an operand that is broadcast.

namespace lk {

// C99's signs and special cases around `exp2_of`, which gets y * log2 |x|.
template <class Exp2> LK_INLINE float signed_power(float x, float y, float log_of_size, Exp2 exp2_of) {
  // A sum, as the compiler would merge a select into the one below, and then test x for every y.
  const float log_for_roots = log_of_size + (x < 0 && x >= -0x1.fffffep127f ? __uint_as_float(0x7fc00000) : 0);
  const bool whole = rintf(y) == y, even = rintf(y / 2) == y / 2;
  const uint32 odd = uint32(whole & !even) << 31;

  const float log = whole ? log_of_size : log_for_roots, raised = exp2_of(y * log);
  const float size = (log == 0) | (y == 0) ? 1 : raised;  // 1 even against NaN
  return __uint_as_float(__float_as_uint(size) | (odd & __float_as_uint(x)));
}

// Within 1 ULP of a 16-bit result.
template <class Stored> LK_INLINE float short_power(float x, float y) {
  // The hardware's log2 has an absolute error of 2^-22: too much next to 1, where two terms of the series do better.
  const float offset = fabsf(x) - 1;
  const float series = offset * fmaf(offset, -0.72134752f, 1.44269504f);
  const bool subnormal = same<Stored, bfloat16> && fabsf(x) < 0x1p-126f;
  const float rough = rough_log2(subnormal ? fabsf(x) * 0x1p24f : fabsf(x)) - (subnormal ? 24 : 0);
  return signed_power(x, y, fabsf(offset) < 0x1p-7f ? series : rough,
                      [](float t) { return same<Stored, half> ? rough_exp2(t) : exp2f(t); });
}

struct TwoFloats { float high, low; };

// log2 of a number that is not negative, to about 30 bits: y multiplies its error by up to 150.
LK_INLINE TwoFloats long_log2(float x) {
  const bool subnormal = x < 0x1p-126f;
  const float normal = subnormal ? x * 0x1p24f : x, rough = rough_log2(normal);  // for zero, infinity and NaN
  const uint32 bits = __float_as_uint(normal);
  const int32 field = (bits - 0x3f3504f3) & 0xff800000;  // leaves m within a factor of sqrt(2) of 1
  const float m = __uint_as_float(bits - field), exponent = fmaf(field, 0x1p-23f, subnormal ? -24 : 0);

  // log2 m = 2 atanh(s) / ln 2, where s = (m - 1) / (m + 1).
  constexpr float kHigh = 2.88539004f, kLow = 3.85192598e-8f;
  const float inverse = rough_reciprocal(m + 1), s = (m - 1) * inverse, z = s * s;
  const float s_low = inverse * fmaf(-s, m - 1, fmaf(-2, s, m - 1));
  const float higher_terms = z * fmaf(fmaf(fmaf(0.339446247f, z, 0.411752760f), z, 0.577081978f), z, 0.961796701f);

  const float head = fmaf(s, kHigh, exponent);
  float tail = fmaf(s, kLow, fmaf(s, kHigh, exponent - head));
  tail = fmaf(s, higher_terms, fmaf(s_low, fmaf(3, higher_terms, kHigh), tail));
  return {fabsf(rough) < 200 ? head + tail : rough, head - (head + tail) + tail};
}

// 2^(high + low), for |high| under 250.
LK_INLINE float long_exp2(float high, float low) {
  const float rounded = high + 0x1.8p23f, f = high - (rounded - 0x1.8p23f) + low;
  float sum = fmaf(fmaf(1.54690628e-4f, f, 1.34012429e-3f), f, 9.61803179e-3f);
  sum = fmaf(fmaf(fmaf(fmaf(sum, f, 5.55032715e-2f), f, 0.240226507f), f, 0.693147182f), f, 1);
  // In two factors, as neither an overflow's nor a subnormal's is a normal float.
  const uint32 whole = __float_as_uint(rounded), part = whole >> 1;
  return sum * __uint_as_float((part + 127) << 23) * __uint_as_float((whole - part + 127) << 23);
}

// Within 4 ULP, as powf is, in fewer instructions.
LK_INLINE float float_power(float x, float y) {
  const TwoFloats log = long_log2(fabsf(x));
  return signed_power(x, y, log.high, [=](float t) {
    const float precise = long_exp2(t, fmaf(y, log.low, fmaf(y, log.high, -t))), out_of_range = rough_exp2(t);
    return fabsf(t) < 200 ? precise : out_of_range;
  });
}

template <class T> LK_INLINE T integer_power(T x, T y) {
  if (y < 0) return x == 1 || x == T(-1) ? (y & 1 ? x : T(1)) : T(0);
  auto result = wrapping(T(1)), square = wrapping(x);
  for (T rest = y; rest; rest >>= 1, square *= square)
    if (rest & 1) result *= square;
  return T(result);
}

template <class Stored, class T> LK_INLINE T raise(T x, T y) {
  if constexpr (is_16_bit_float<Stored>) return short_power<Stored>(x, y);
  else if constexpr (same<T, float>) return float_power(x, y);
  else if constexpr (same<T, double>) return x == 1 || y == 0 ? 1 : pow(x, y);  // glibc spares only quiet NaNs
  else return integer_power(x, y);
}

}  // namespace lk
