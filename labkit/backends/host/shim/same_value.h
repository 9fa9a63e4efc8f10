// Whether two threads stored the same value, in a type that is not known. Part of the scheduler.
#pragma once

#include <stdint.h>
#include <string.h>

namespace labkit {

// The lanes of a butterfly reduction take their operands in different orders. So they agree on every bit of
// the result, but for the sign of a zero and the sign and payload of a NaN.
template <class Integer, int FractionBits>
bool are_same_floats(const unsigned char* first, const unsigned char* second, size_t bytes) {
  constexpr Integer magnitude = ~uint64_t(0) >> (65 - 8 * sizeof(Integer));
  constexpr Integer infinity = magnitude >> FractionBits << FractionBits;
  // A small negative integer has the bits of a NaN, though of none that arithmetic makes.
  auto is_small_integer = [](Integer x) { return x < 0 && x > -(Integer(1) << (FractionBits - 2)); };
  if (bytes % sizeof(Integer)) return false;
  for (size_t i = 0; i < bytes; i += sizeof(Integer)) {
    Integer a, b;
    memcpy(&a, first + i, sizeof a);
    memcpy(&b, second + i, sizeof b);
    if (a == b || !((a | b) & magnitude)) continue;
    if ((a & magnitude) <= infinity || (b & magnitude) <= infinity) return false;
    if (is_small_integer(a) && is_small_integer(b)) return false;
  }
  return true;
}

inline bool is_same_value(const unsigned char* first, const unsigned char* second, size_t bytes) {
  return !memcmp(first, second, bytes) || are_same_floats<int16_t, 10>(first, second, bytes) ||
         are_same_floats<int32_t, 23>(first, second, bytes) || are_same_floats<int64_t, 52>(first, second, bytes);
}

}  // namespace labkit
