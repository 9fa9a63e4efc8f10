// Stands in for <stdint.h>, <cmath>, <cfloat> and the like, on both back ends.
#pragma once

#include <traits.cuh>

// After CUB, libcu++ has defined these already, to the same values.
#pragma nv_diagnostic push
#pragma nv_diag_suppress 47
#define CHAR_BIT 8
#define INT8_MIN (-128)
#define INT8_MAX 127
#define UINT8_MAX 255
#define INT16_MIN (-32768)
#define INT16_MAX 32767
#define UINT16_MAX 65535
#define INT32_MIN (-INT32_MAX - 1)
#define INT32_MAX 2147483647
#define UINT32_MAX 4294967295U
#define INT64_MIN (-INT64_MAX - 1)
#define INT64_MAX 9223372036854775807LL
#define UINT64_MAX 18446744073709551615ULL
#define INT_MIN INT32_MIN
#define INT_MAX INT32_MAX
#define UINT_MAX UINT32_MAX
#define LLONG_MIN INT64_MIN
#define LLONG_MAX INT64_MAX
#define ULLONG_MAX UINT64_MAX
#define SIZE_MAX UINT64_MAX
#pragma nv_diagnostic pop

#define FLT_MIN 0x1p-126f
#define FLT_MAX 0x1.fffffep127f
#define FLT_EPSILON 0x1p-23f
#define DBL_MIN 0x1p-1022
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_EPSILON 0x1p-52

namespace std {

using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::intptr_t, ::uintptr_t, ::size_t, ::ptrdiff_t;
using ::abs, ::fabs, ::fmin, ::fmax, ::fma, ::fmod, ::sqrt, ::hypot, ::pow, ::exp, ::exp2, ::expm1;
using ::log, ::log2, ::log1p, ::sin, ::cos, ::tan, ::tanh, ::erf, ::floor, ::ceil, ::trunc, ::round, ::rint;
using ::copysign, ::isnan, ::isinf, ::isfinite, ::signbit;

}  // namespace std
