// Rounding to 16-bit floats in integer arithmetic, since not every compiler and CPU has the types.
#pragma once

namespace labkit {

enum class Rounding { nearest, toward_zero, down, up };

template <int FractionBits>
struct Format16 {
  static constexpr int bias = (1 << (14 - FractionBits)) - 1;
  static constexpr unsigned infinity = 0x7FFF >> FractionBits << FractionBits, nan = 0x7FFF;

  static float decode(unsigned short bits) {
    if (FractionBits == 7) return __uint_as_float(unsigned(bits) << 16);
    unsigned sign = unsigned(bits & 0x8000) << 16, magnitude = bits & 0x7FFF;
    if (magnitude < 0x400) return __uint_as_float(sign | __float_as_uint(magnitude * 0x1p-24f));
    return __uint_as_float(sign | ((magnitude << 13) + ((magnitude < infinity ? 127 - bias : 224) << 23)));
  }

  static unsigned short encode(double value, Rounding rounding = Rounding::nearest) {
    auto bits = bit_cast<unsigned long long>(value);
    unsigned sign = bits >> 48 & 0x8000;
    if (isnan(value)) return nan;
    if (isinf(value)) return sign | infinity;
    if (value == 0) return sign;

    int exponent = int(bits >> 52 & 0x7FF) - 1023 + bias;
    unsigned long long significand = (bits & ((1ull << 52) - 1)) | 1ull << 52;
    int dropped_bits = min(52 - FractionBits + max(1 - exponent, 0), 62);
    unsigned long long dropped = significand & ((1ull << dropped_bits) - 1), half = 1ull << (dropped_bits - 1);
    // The leading one carries into the exponent field, as does rounding up from all ones.
    unsigned kept = (max(exponent - 1, 0) << FractionBits) + (significand >> dropped_bits);
    bool nearest = rounding == Rounding::nearest, outward = rounding == (sign ? Rounding::down : Rounding::up);
    kept += nearest ? dropped + (kept & 1) > half : outward && dropped;
    return sign | min(kept, nearest || outward ? infinity : infinity - 1);
  }
};

// Rounded to odd: the last bit records "inexact", so that rounding again to 16 bits acts as the only rounding.
inline double sum_to_odd(double a, double b) {
  double sum = a + b, b_part = sum - a, error = (a - (sum - b_part)) + (b - b_part);
  if (!isfinite(sum) || error == 0) return sum;
  return bit_cast<double>((bit_cast<long long>(sum) - (signbit(error) != signbit(sum))) | 1);
}

template <class Integer>
inline double integer_to_odd(Integer x) {
  return sum_to_odd(double(x - x % 2048), double(x % 2048));
}

}  // namespace labkit
