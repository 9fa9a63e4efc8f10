// Runs a grid on one CPU thread, block after block.
//
// A fiber calls the kernel for one thread after another. When a thread has to wait at a barrier it keeps that
// fiber, and a fresh one carries on with the next thread. So a kernel without barriers is a plain loop.
#ifdef __APPLE__
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#endif

#include "scheduler.h"

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <ucontext.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace labkit {
namespace {

constexpr unsigned max_threads = 1024, warp_size = 32;
constexpr size_t stack_bytes = 640 << 10;  // a GPU thread may have 512 KiB of local memory
constexpr size_t stack_guard_bytes = 64 << 10;

struct Fiber {
  jmp_buf start;
};

struct Thread {
  uint3 index;
  jmp_buf resume;
  unsigned mask, source_lane;
  unsigned long long offered;
  WarpResult received;
};

struct Warp {
  unsigned alive, waiting;
};

const Kernel* kernel;
void** params;
uint3 grid;
unsigned block_threads, shared_bytes;

Thread threads[max_threads];
Warp warps[max_threads / warp_size];
unsigned current, started, alive;

Fiber fibers[max_threads + 1];
Fiber *idle_fibers[max_threads + 1], *running_fiber;
unsigned fiber_count, idle_count;

unsigned ready[max_threads], ready_head, ready_tail;  // a ring
unsigned at_barrier[max_threads], barrier_count, barrier_votes;
BarrierResult barrier_result;

jmp_buf launcher;
char failure[512];
volatile sig_atomic_t launching, ticks_in_block;
void* fault_address;

[[noreturn]] void fail(const char* format, ...) {
  char cause[400];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, sizeof cause, format, arguments);
  va_end(arguments);
  uint3 block = *kernel->block_index, thread = threads[current].index;
  snprintf(failure, sizeof failure, "In block (%u, %u, %u), thread (%u, %u, %u): %s.", block.x, block.y, block.z,
           thread.x, thread.y, thread.z, cause);
  _longjmp(launcher, 1);
}

// Barriers. As on a GPU, threads that have returned are not waited for.

void make_ready(unsigned thread) { ready[ready_tail++ % max_threads] = thread; }

void release_block_if_complete() {
  if (barrier_count < alive) return;
  barrier_result = {int(barrier_votes), int(barrier_count)};
  for (unsigned i = 0; i < barrier_count; ++i) make_ready(at_barrier[i]);
  barrier_count = barrier_votes = 0;
}

template <class Visit>
void for_each_lane(unsigned lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(unsigned(__builtin_ctz(lanes)));
}

void release_warp_if_complete(unsigned warp, unsigned mask) {
  unsigned lanes = mask & warps[warp].alive, ballot = 0;
  if (lanes & ~warps[warp].waiting) return;
  Thread* member = threads + warp * warp_size;
  bool same_call = true;
  for_each_lane(lanes, [&](unsigned lane) {
    same_call &= member[lane].mask == mask;
    ballot |= unsigned(member[lane].offered != 0) << lane;
  });
  if (!same_call) return;
  for_each_lane(lanes, [&](unsigned lane) {
    unsigned source = member[lane].source_lane;
    // An absent lane's value is undefined. All ones is a NaN, which a check will see.
    member[lane].received = {lanes >> source & 1 ? member[source].offered : ~0ull, ballot, lanes};
    make_ready(warp * warp_size + lane);
  });
  warps[warp].waiting &= ~lanes;
}

void retire(unsigned thread) {
  unsigned warp = thread / warp_size;
  warps[warp].alive &= ~(1u << thread % warp_size);
  --alive;
  if (barrier_count) release_block_if_complete();
  for_each_lane(warps[warp].waiting,
                [&](unsigned lane) { release_warp_if_complete(warp, threads[warp * warp_size + lane].mask); });
}

// Fibers. ucontext gives each its stack; _setjmp switches, because swapcontext makes a system call.

ucontext_t creator;
[[noreturn]] void run_threads();

void park_new_fiber() {
  if (!_setjmp(running_fiber->start)) setcontext(&creator);
  run_threads();
}

void create_fiber() {
  void* memory = mmap(nullptr, stack_guard_bytes + stack_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) fail("no memory is left for the thread's stack");
  mprotect(memory, stack_guard_bytes, PROT_NONE);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = static_cast<char*>(memory) + stack_guard_bytes;
  // Staggered, or the tops of all stacks would share one cache set.
  context.uc_stack.ss_size = stack_bytes - fiber_count % 64 * 320;
  context.uc_link = nullptr;
  makecontext(&context, park_new_fiber, 0);
  running_fiber = &fibers[fiber_count++];
  swapcontext(&creator, &context);
}

[[noreturn]] void switch_to_next() {
  if (ready_head != ready_tail) {
    current = ready[ready_head++ % max_threads];
    *kernel->thread_index = threads[current].index;
    _longjmp(threads[current].resume, 1);
  }
  if (started == block_threads)
    fail("deadlock: threads wait at a barrier or warp intrinsic that the others it names never reach");
  if (idle_count)
    running_fiber = idle_fibers[--idle_count];
  else
    create_fiber();
  _longjmp(running_fiber->start, 1);
}

void wait() {
  if (!_setjmp(threads[current].resume)) switch_to_next();
}

BarrierResult sync_block(bool vote) {
  at_barrier[barrier_count++] = current;
  barrier_votes += vote;
  release_block_if_complete();
  wait();
  return barrier_result;
}

WarpResult sync_warp(unsigned mask, unsigned long long value, unsigned source_lane) {
  unsigned warp = current / warp_size, lane = current % warp_size;
  if (!(mask >> lane & 1)) fail("lane %u calls a warp intrinsic whose mask 0x%08x leaves it out", lane, mask);
  Thread& thread = threads[current];
  thread.mask = mask;
  thread.offered = value;
  thread.source_lane = source_lane % warp_size;
  warps[warp].waiting |= 1u << lane;
  release_warp_if_complete(warp, mask);
  wait();
  return thread.received;
}

// The grid.

bool advance(uint3& index, uint3 size) {
  if (++index.x < size.x) return true;
  index.x = 0;
  if (++index.y < size.y) return true;
  index.y = 0;
  return ++index.z < size.z;
}

void begin_block() {
  started = 0;
  alive = block_threads;
  for (unsigned first = 0; first < block_threads; first += warp_size)
    warps[first / warp_size] = {block_threads - first < warp_size ? (1u << (block_threads - first)) - 1 : ~0u, 0};
  if (shared_bytes) memset(kernel->dynamic_shared, 0xFF, shared_bytes);  // uninitialised, so NaN
  ticks_in_block = 0;
}

void run_threads() {
  Fiber* self = running_fiber;
  for (;;) {
    while (started < block_threads) {
      unsigned thread = current = started++;
      *kernel->thread_index = threads[thread].index;
      kernel->run_thread(params);
      retire(thread);
    }
    if (alive) {
      idle_fibers[idle_count++] = self;
      switch_to_next();
    }
    if (!advance(*kernel->block_index, grid)) _longjmp(launcher, 1);
    begin_block();
  }
}

const Scheduler scheduler = {sync_block, sync_warp, fail};

// Faults, in a process that exists only to run kernels.

constexpr int ticks_to_limit = 8;

void on_signal(int number, siginfo_t* details, void*) {
  if (number == SIGVTALRM) {
    if (launching && (ticks_in_block = ticks_in_block + 1) > ticks_to_limit)
      fail("the block ran past the time limit. Is a loop endless, or waiting for a thread that has yet to run? "
           "If it is only slow, raise host_timeout");
  } else if (!launching) {
    signal(number, SIG_DFL);
    raise(number);
  } else if (number == SIGSEGV || number == SIGBUS) {
    fault_address = details->si_addr;
    fail("illegal memory access at 0x%zx", size_t(fault_address));
  } else {
    fail(number == SIGFPE ? "integer division by zero, or of the most negative integer by -1"
                          : "the kernel trapped, or ran off the end of a function that returns a value");
  }
}

}  // namespace

// Returns null, or what went wrong.
EXPORT const char* labkit_launch(const Kernel* launched, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned dynamic_bytes,
                                 void** arguments) {
  if (!grid_x || !grid_y || !grid_z || grid_x >> 31 || grid_y >> 16 || grid_z >> 16)
    return "Invalid launch: a grid is 1 to 2147483647 blocks in x, and 1 to 65535 in y and z.";
  block_threads = block_x * block_y * block_z;
  if (!block_threads || block_threads > max_threads || block_x > max_threads || block_y > max_threads || block_z > 64)
    return "Invalid launch: a block is 1 to 1024 threads, at most 64 in z.";
  if (dynamic_bytes > max_dynamic_shared) return "Invalid launch: a block has at most 227 KiB of shared memory.";

  kernel = launched;
  params = arguments;
  shared_bytes = dynamic_bytes;
  *kernel->scheduler = &scheduler;
  *kernel->grid_size = grid = {grid_x, grid_y, grid_z};
  *kernel->block_size = {block_x, block_y, block_z};
  *kernel->block_index = {};
  uint3 index = {};
  for (unsigned i = 0; i < block_threads; ++i, advance(index, *kernel->block_size)) threads[i].index = index;

  // A failed launch leaves threads in mid-flight: forget them.
  for (idle_count = 0; idle_count < fiber_count; ++idle_count) idle_fibers[idle_count] = &fibers[idle_count];
  ready_head = ready_tail = barrier_count = barrier_votes = current = 0;
  failure[0] = 0;
  begin_block();
  launching = true;
  if (!_setjmp(launcher)) switch_to_next();
  launching = false;
  return failure[0] ? failure : nullptr;
}

// From now on a fault, or a block that takes this much CPU time, fails the launch. The process must then exit.
EXPORT void labkit_catch_faults(double block_seconds) {
  static char signal_stack[128 << 10];  // the fault may be an overflow of the thread's own
  stack_t stack = {};
  stack.ss_sp = signal_stack;
  stack.ss_size = sizeof signal_stack;
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  const int numbers[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGVTALRM};
  for (int number : numbers) sigaction(number, &action, nullptr);
  double tick = block_seconds / ticks_to_limit;
  timeval period = {time_t(tick), suseconds_t((tick - time_t(tick)) * 1e6)};
  itimerval timer = {period, period};
  setitimer(ITIMER_VIRTUAL, &timer, nullptr);
}

EXPORT void* labkit_fault_address() { return fault_address; }

// Unlike a GPU's, this switch covers double as well as float.
EXPORT void labkit_flush_subnormals(bool flush) {
#if defined(__x86_64__)
  constexpr unsigned bits = 0x8040;  // flush to zero, denormals are zero
  __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~bits) | (flush ? bits : 0));
#elif defined(__aarch64__)
  constexpr unsigned long bit = 1ul << 24;
  unsigned long control;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"((control & ~bit) | (flush ? bit : 0)));
#endif
}

}  // namespace labkit
