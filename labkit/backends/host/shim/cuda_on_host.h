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
// Blocks run one after another, so they can all use the same variable. shared_memory.h says why it is
// thread_local. Without `used`, one that is never written would be folded to zero.
#define __shared__ static thread_local __attribute__((used)) __align__(16)

// For the functions that write the shim's own data. Inlined, they would get the race detector's hooks too.
#ifdef LABKIT_WATCH_RACES
#define LABKIT_UNWATCHED inline __attribute__((noinline, no_sanitize("thread", "alignment")))
#else
#define LABKIT_UNWATCHED LABKIT_HOT
#endif

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;

static uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

namespace labkit {

static Scheduler* scheduler;
static Lane* running;

alignas(1024) static unsigned char dynamic_shared[max_dynamic_shared + shared_margin];

// The linker puts initialised data before the __shared__ variables, and .tcommon after them.
alignas(16) static thread_local unsigned char margin_before[shared_margin] = {1};
#ifdef __ELF__
asm(".pushsection .tcommon, \"awT\", %nobits; labkit_margin_after: .zero 8192; .popsection");
static_assert(shared_margin == 8192);
extern "C" __attribute__((visibility("hidden"))) __thread unsigned char labkit_margin_after[];
#else
static thread_local unsigned char labkit_margin_after[shared_margin];
#endif

static Margins static_margins() { return {margin_before, labkit_margin_after}; }

struct Handover {
  Fiber *from, *to;
};

// Lets the next lane run. Returns this one, when the scheduler has released it.
LABKIT_HOT Lane* pass_on(Handover handover) {
#ifdef LABKIT_PORTABLE_FIBERS
  return static_cast<Lane*>(scheduler->switch_fiber(handover.from, handover.to));
#else
  return static_cast<Lane*>(switch_fiber(handover.from, handover.to));
#endif
}

LABKIT_HOT unsigned lane() { return running->number; }

// What the lanes of a warp brought to one intrinsic. It holds until the caller next waits.
struct Meeting {
  const unsigned long long* values;
  unsigned lanes;  // those that took part

  template <class T>
  LABKIT_HOT T from(unsigned source, T value) const {
    unsigned long long bits = __builtin_expect(lanes >> source & 1, 1) ? values[source] : scheduler->poison;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
  }
};

LABKIT_UNWATCHED Handover arrive_in_warp(unsigned mask, unsigned long long bits) {
  Lane* lane = running;
  Warp* warp = lane->warp;
  unsigned number = lane->number;
  if (mask != ~0u && !(mask >> number & 1))
    scheduler->fail("lane %u calls a warp intrinsic whose mask 0x%08x leaves it out", number, mask);
  warp->offered[number] = bits;
  warp->masks[number] = mask;
  return {lane, lane->next};
}

LABKIT_UNWATCHED Handover arrive_at_barrier() {
  Lane* lane = running;
  lane->warp->masks[lane->number] = at_barrier;
  return {lane, lane->next};
}

LABKIT_UNWATCHED Meeting resume(Lane* lane, unsigned mask) {
  running = lane;
  threadIdx = lane->index;
  return {lane->warp->delivered, mask & lane->warp->alive_at_release};
}

template <class T>
LABKIT_HOT Meeting meet(unsigned mask, T value) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  return resume(pass_on(arrive_in_warp(mask, bits)), mask);
}

// While one of these lives, the running thread's accesses are a single atomic operation.
#ifdef LABKIT_WATCH_RACES
struct Atomic {
  Atomic(const volatile void* address, unsigned bytes, bool is_exchange = false) : is_exchange(is_exchange) {
    scheduler->begin_atomic(const_cast<const void*>(address), bytes);
  }
  ~Atomic() { scheduler->end_atomic(is_exchange); }
  bool is_exchange;
};
inline void fence(bool is_device_wide) { scheduler->on_fence(is_device_wide); }
constexpr Lane** watched_lane = &running;
#else
struct Atomic {
  Atomic(const volatile void*, unsigned, bool = false) {}
};
inline void fence(bool) {}
constexpr Lane** watched_lane = nullptr;
#endif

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

template <int... Index>
struct Indices {};
template <int Count, int... Index>
struct CountTo : CountTo<Count - 1, Count - 1, Index...> {};
template <int... Index>
struct CountTo<0, Index...> : Indices<Index...> {};

template <class Function, Function kernel, class... Parameter, int... Index>
LABKIT_HOT void call(void** params, Indices<Index...>) {
  kernel(*static_cast<Parameter*>(params[Index])...);
}

LABKIT_UNWATCHED void begin_thread(Lane* lane) {
  running = lane;
  threadIdx = lane->index = lane->warp->indices[lane->number];
}

LABKIT_UNWATCHED Handover end_thread() {
  Lane* lane = running;
  lane->warp->alive &= ~(1u << lane->number);
  return {lane, lane->next};
}

template <class Function, Function kernel, class... Parameter>
LABKIT_HOT void run_threads(Lane* lane, void (*)(Parameter...)) {
  for (;;) {
    begin_thread(lane);
    call<Function, kernel, Parameter...>(scheduler->params, CountTo<sizeof...(Parameter)>{});
    lane = pass_on(end_thread());
  }
}

}  // namespace labkit

#ifdef LABKIT_WATCH_RACES
#include "race_hooks.h"
#endif

// A CPU mispredicts each return from a function within which the lanes took turns, so inlining every call halves
// the time of a kernel that shuffles. The engine's kernels do not, and would only take longer to compile.
#ifdef LABKIT_INLINE_EVERY_CALL
#define LABKIT_FLATTEN __attribute__((flatten))
#else
#define LABKIT_FLATTEN
#endif

// Under g++'s -fwhole-program, every other name is private to the source.
#define LABKIT_VISIBLE __attribute__((externally_visible, visibility("default")))

#define LABKIT_EXPORT(...)                                                                    \
  LABKIT_FLATTEN static void labkit_run_lane(labkit::Fiber* fiber) {                          \
    auto lane = static_cast<labkit::Lane*>(fiber);                                            \
    labkit::run_threads<decltype(&__VA_ARGS__), &__VA_ARGS__>(lane, &__VA_ARGS__);            \
  }                                                                                           \
  extern "C" {                                                                                \
  LABKIT_VISIBLE labkit::Kernel labkit_kernel = {                                             \
      labkit_run_lane, &threadIdx, &blockIdx, &blockDim, &gridDim, labkit::dynamic_shared,    \
      labkit::static_margins, &labkit::scheduler, labkit::watched_lane};                      \
  }

// A CPU would let a misaligned vector access pass; a GPU faults.
inline void labkit_require_aligned(const void* pointer, unsigned bytes) {
  if (reinterpret_cast<size_t>(pointer) % bytes)
    labkit::scheduler->fail("misaligned address: a %u-byte access at %p", bytes, pointer);
}

LABKIT_HOT void __syncthreads() { labkit::resume(labkit::pass_on(labkit::arrive_at_barrier()), 0); }

template <class T>
LABKIT_HOT T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
  labkit::Meeting meeting = labkit::meet(mask, value);
  unsigned lane = labkit::lane(), source = (lane ^ flip) % warpSize;
  return meeting.from(source <= (lane | (width - 1)) ? source : lane, value);
}

// Threads switch only at barriers, so every read-modify-write is atomic.
template <class T>
inline T atomicAdd(T* address, typename labkit::Same<T>::type value) {
  labkit::Atomic atomic(address, sizeof(T));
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
