// Right kernels, and beside each the ways in which real ones have gone wrong.
// None strays further than the checker's guard bands, so a GPU survives them all.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

using int64 = long long;

#define EACH(i) for (int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x; i < n; i += int64(gridDim.x) * blockDim.x)
#define UNARY(name, In, Out, expression) \
  __global__ void name(const In* xs, Out* out, int64 n) { EACH(i) { const In x = xs[i]; out[i] = expression; } }
#define BINARY(name, In, Out, expression)                             \
  __global__ void name(const In* xs, const In* ys, Out* out, int64 n) { \
    EACH(i) { const In x = xs[i], y = ys[i]; out[i] = expression; }   \
  }

// Wrong values

BINARY(divide, float, float, x / y)
BINARY(divide_that_adds, float, float, x + y)
BINARY(divide_by_reciprocal, float, float, x * (1 / y))

BINARY(equal, float, bool, x == y)
BINARY(equal_with_tolerance, float, bool, x == y || fabsf(x - y) < 1e-8f)
BINARY(equal_bits, float, bool, __float_as_uint(x) == __float_as_uint(y) && x == x)
BINARY(equal_through_double, int64, bool, double(x) == double(y))
BINARY(less_as_negated_greater, float, bool, !(x > y))
BINARY(not_equal, __half, bool, __hneu(x, y))
BINARY(not_equal_ordered, __half, bool, __hne(x, y))

BINARY(add, float, float, x + y)
BINARY(add_half, __half, __half, __float2half(__half2float(x) + __half2float(y)))
BINARY(add_saturating, signed char, signed char, max(-128, min(127, x + y)))
BINARY(subtract_negated, float, float, -(y - x))
BINARY(maximum_dropping_nan, float, float, x == y ? (signbit(x) ? y : x) : fmaxf(x, y))
BINARY(multiply_through_double, int64, int64, fabs(double(x) * y) < 0x1p63 ? int64(double(x) * y) : 1ull * x * y)

UNARY(complex_abs, float2, float, hypotf(x.x, x.y))
UNARY(complex_abs_by_squares, float2, float, sqrtf(x.x * x.x + x.y * x.y))
UNARY(to_half_through_float, double, __half, __float2half(float(x)))
UNARY(to_bfloat16, float, __nv_bfloat16, __float2bfloat16(x))
UNARY(to_bfloat16_truncating, float, __nv_bfloat16, __ushort_as_bfloat16(__float_as_uint(x) >> 16))

// Wrong places

BINARY(add_with_one_wrong, float, float, i == 777777 ? (x + y == 1 ? 2 : 1) : x + y)
BINARY(add_to_what_was_there, float, float, x + y + (out[i] > 1 ? out[i] : -0.0f))

__global__ void add_once_a_thread(const float* x, const float* y, float* out, int64 n) {
  const int64 i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] + y[i];
}

__global__ void add_without_tail(const float* x, const float* y, float* out, int64 n) {
  EACH(i) if (i < n / 4 * 4) out[i] = x[i] + y[i];
}

__global__ void add_past_the_end(const float* x, const float* y, float* out, int64 n) {
  n += 1;
  EACH(i) out[i] = x[i] + y[i];
}

__global__ void copy_past_the_end(const float* x, float* out, int64 n) {
  n = (n + 3) / 4 * 4;
  EACH(i) out[i] = x[i];
}

__global__ void add_before_the_start(const float* x, const float* y, float* out, int64 n) {
  EACH(i) out[i] = x[i] + y[i];
  if (n) out[-1] = 0;
}

__global__ void add_clobbering(const float* x, float* y, float* out, int64 n) {
  EACH(i) out[i] = y[i] += x[i];
}

__global__ void add_assuming_alignment(const float* x, const float* y, float* out, int64 n) {
  y -= size_t(y) % 16 / sizeof(float);
  EACH(i) out[i] = x[i] + y[i];
}

__global__ void abs_with_32_bit_index(const signed char* x, signed char* out, int64 n) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] < 0 ? -x[i] : x[i];
}

// Right values by wrong means, which only a sanitizer sees. n >> 62 is a zero that the compiler cannot know.

__device__ float unchanged(float value, float other, int64 n) {
  return __uint_as_float(__float_as_uint(value) | (__float_as_uint(other) & unsigned(n >> 62)));
}

BINARY(add_reading_past_the_end, float, float, unchanged(x + y, xs[i + 1], n))

__global__ void add_with_a_race(const float* x, const float* y, float* out, int64 n) {
  __shared__ float tile[256];
  const int64 i = blockIdx.x * blockDim.x + threadIdx.x;
  tile[threadIdx.x] = i;
  const float from_another_warp = tile[(threadIdx.x + 32) % 256];
  if (i < n) out[i] = unchanged(x[i] + y[i], from_another_warp, n);
}

// Any layout. `dims` has a row of extent and three strides for each dimension, from the innermost.

template <int kMostDims = 32, bool kNegated = false>
__global__ void less_strided(const float* x, const float* y, bool* out, const int64* dims, int rank, int64 n) {
  EACH(i) {
    int64 at[3] = {}, rest = i;
    for (int d = 0; d < rank; rest /= dims[4 * d++])
      for (int k = d < kMostDims ? 0 : 2; k < 3; ++k) at[k] += rest % dims[4 * d] * dims[4 * d + 1 + k];
    out[at[2]] = kNegated ? !(x[at[0]] > y[at[1]]) : x[at[0]] < y[at[1]];
  }
}

// masked_fill, with the value as the type that carries it

template <class T, class Carrier, bool kZeroByMemset = false>
__global__ void masked_fill(const T* x, const bool* mask, Carrier value, T* out, int64 n) {
  const bool is_largest = T(0.5) == 0 && value >= Carrier(0x1p63);
  const T fill = kZeroByMemset && value == 0 ? T(0) : is_largest ? T(~0ull >> 1) : T(value);
  EACH(i) out[i] = mask[i] ? fill : x[i];
}

// one_hot

template <class Label = int64, class Offset = int64, bool kClamp = false, bool kZeroFirst = true>
__global__ void one_hot(const int64* labels, int64 depth, float* out, int64 n) {
  EACH(row) {
    float* start = out + Offset(row * depth);
    for (int64 column = 0; kZeroFirst && column < depth; ++column) start[column] = 0;
    int64 label = Label(labels[row]);
    if (kClamp) label = label < 0 ? 0 : label >= depth ? depth - 1 : label;
    if (label >= 0 && label < depth) start[label] = 1;
  }
}

// Row softmax in two launches

__global__ void row_maximum(const float* x, int64 columns, float* maximum, int64 n) {
  EACH(row) {
    maximum[row] = x[row * columns];
    for (int64 c = 1; c < columns; ++c) maximum[row] = fmaxf(maximum[row], x[row * columns + c]);
  }
}

__global__ void row_softmax(const float* x, const float* shift, int64 columns, float* out, int64 n) {
  EACH(row) {
    double total = 0;
    for (int64 c = 0; c < columns; ++c) total += out[row * columns + c] = expf(x[row * columns + c] - shift[row]);
    for (int64 c = 0; c < columns; ++c) out[row * columns + c] /= total;
  }
}
