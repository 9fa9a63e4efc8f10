// The core of CUDA C++ for a CPU. It precedes every kernel, so it stays small and includes no system header.
#pragma once

#include "c_math.h"
#include "scheduler.h"

#define LABKIT_HOST 1

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so they can all use the same variable.
#define __shared__ static __align__(16)

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;

static uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

namespace labkit {

static const Scheduler* scheduler;
alignas(1024) static unsigned char dynamic_shared[max_dynamic_shared];

template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
struct Same {
  using type = T;
};

template <int... I>
struct Indices {};
template <int N, int... I>
struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I>
struct CountTo<0, I...> : Indices<I...> {};

template <class... Parameter, int... I>
inline void call(void (*kernel)(Parameter...), void** params, Indices<I...>) {
  kernel(*static_cast<Parameter*>(params[I])...);
}

template <class... Parameter>
inline void call(void (*kernel)(Parameter...), void** params) {
  call(kernel, params, CountTo<sizeof...(Parameter)>{});
}

}  // namespace labkit

#define LABKIT_EXPORT(...)                                                                        \
  static void labkit_run_thread(void** params) { labkit::call(&__VA_ARGS__, params); }            \
  extern "C" __attribute__((visibility("default"))) const labkit::Kernel labkit_kernel = {        \
      labkit_run_thread, &threadIdx, &blockIdx, &blockDim, &gridDim, labkit::dynamic_shared,      \
      &labkit::scheduler};

// A CPU would let a misaligned vector access pass; a GPU faults.
inline void labkit_require_aligned(const void* pointer, unsigned bytes) {
  if (reinterpret_cast<size_t>(pointer) % bytes)
    labkit::scheduler->fail("misaligned address: a %u-byte access at %p", bytes, pointer);
}

inline void __syncthreads() { labkit::scheduler->sync_block(false); }

// Threads switch only at barriers, so every read-modify-write is atomic.
template <class T>
inline T atomicAdd(T* address, typename labkit::Same<T>::type value) {
  T old = *address;
  *address = old + value;
  return old;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline unsigned __float_as_uint(float x) { return labkit::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return labkit::bit_cast<float>(x); }
inline int __float_as_int(float x) { return labkit::bit_cast<int>(x); }
inline float __int_as_float(int x) { return labkit::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return labkit::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return labkit::bit_cast<double>(x); }
