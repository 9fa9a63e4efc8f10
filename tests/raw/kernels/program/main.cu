// A whole program, as nvcc takes it and NVRTC does not.
#include <cstdio>
#include <string>
#include <vector>

#include "parts/types.h"

const std::string usage = R"(a stray " and { in text)";

__global__ void add(floatX* out, const floatX* x, const floatX* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = floatX(float(x[i]) + float(y[i]));
}

template <class T, int BY = 2>
__global__ void __launch_bounds__(128) scale(const T* __restrict__ x, T* out) {
  out[threadIdx.x] = T(float(x[threadIdx.x]) * BY);
}

__global__ void reverse(int* x) {
  extern __shared__ int staged[];
  staged[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
}

__global__ void divide(float* x, float by) { *x /= by; }

static __global__ void file_local(int* out) { *out = 1; }
namespace {
__global__ void unnamed(int* out) { *out = 2; }
}  // namespace
namespace PROJECT::inner {
__global__ void nested(int* out) { *out = 3; }
}  // namespace PROJECT::inner
extern "C" __global__ void plain_c(int* out) { *out = 4; }
STORE(from_macro, 5)

__global__ void store(int* out) { *out = 6; }
__global__ void store(const int* out) {}
__global__ void store(float* out, const __grid_constant__ float value) { *out = value; }
template <class T>
__global__ void store(T* out, const T* from, int at) { *out = from[at]; }

void reverse(std::vector<int>& x) { reverse<<<1, x.size()>>>(x.data()); }

struct Range {};
namespace project {
namespace {
inline namespace v1 {
struct Range {
  int first, last;
};
template <class T, class Wide = double>
__global__ void copy(const T* x, Wide* out, Range range) { *out = x[range.first]; }
template <class T, class Wide = double>
void copy(const T* x, Wide* out) { copy<<<1, 1>>>(x, out, Range{}); }
}  // namespace v1
}  // namespace
}  // namespace project

#ifdef EXTRA
__global__ void extra(int* out) { *out = 7; }
#endif

int main() {
  std::vector<floatX> values(32);
  floatX* x;
  cudaMalloc(&x, values.size() * sizeof(floatX));
  add<<<1, 32>>>(x, x, x, values.size());
  std::puts(usage.c_str());
}
