// Runs a grid on one CPU thread, block after block.
//
// Each lane is a fiber. In a round, the lanes of one warp that can run do so in turn, each until it waits or
// returns; the last hands back to the scheduler, which releases those whose partners have all come. A warp has
// round after round until it reaches a barrier, so it gets as far ahead of the others as a GPU could let it.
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
#include <sys/time.h>

#include "order.h"
#include "race_watch.h"
#include "shared_memory.h"
#include "stacks.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace labkit {
namespace {

constexpr unsigned max_warps = max_threads / warp_size, all_lanes = ~0u;
constexpr unsigned rounds_in_a_turn = 1 << 16;  // a warp that has had so many may be polling for another

// By order. All ones is a NaN, but max and min pass over a NaN, so the others are huge and of either sign.
constexpr unsigned char poisons[] = {0xFF, 0x7F, 0xFE};

// The fibers that run a warp. When it ends they serve the next, so a kernel without barriers needs only one crew.
struct Crew : Warp {
  Lane lanes[warp_size];
  unsigned runnable;
  unsigned linked;  // the lanes that are chained from `first`
  Fiber* first;
};

const Kernel* kernel;
Sequencer sequencer;
unsigned block_threads;
uint3 thread_indices[max_threads];
unsigned char lane_sequence[warp_size];

Crew crews[max_warps];
Crew* idle_crews[max_warps];
unsigned crew_count, idle_count;
Fiber own_fiber;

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
  uint3 block = *kernel->block_index, thread = *kernel->thread_index;
  snprintf(failure, sizeof failure, "In block (%u, %u, %u), thread (%u, %u, %u): %s.", block.x, block.y, block.z,
           thread.x, thread.y, thread.z, cause);
  _longjmp(launcher, 1);
}

Scheduler scheduler = {fail, switch_fiber};

unsigned low_bits(unsigned count) { return count < 32 ? (1u << count) - 1 : ~0u; }

// Warps. As on a GPU, threads that have returned are not waited for.

Crew* new_crew() {
  Crew& crew = crews[crew_count++];
  crew.linked = 0;
  for (unsigned number = 0; number < warp_size; ++number) {
    Lane& lane = crew.lanes[number];
    if (!lane.stack_top) lane.stack_top = new_stack(number);
    if (!lane.stack_top) fail("no memory is left for the thread's stack");
    lane.warp = &crew;
    lane.number = number;
    start_fiber(&lane, lane.stack_top, kernel->run_lane);
  }
  return &crew;
}

Crew* begin_warp(unsigned warp) {
  Crew* crew = idle_count ? idle_crews[--idle_count] : new_crew();
  crew->indices = thread_indices + warp * warp_size;
  crew->alive = crew->runnable = low_bits(block_threads - warp * warp_size);
  return crew;
}

void link_runnable(Crew& crew) {
  Fiber** link = &crew.first;
  for (unsigned number : lane_sequence) {
    if (!(crew.runnable >> number & 1)) continue;
    *link = &crew.lanes[number];
    link = &crew.lanes[number].next;
  }
  *link = &own_fiber;
  crew.linked = crew.runnable;
}

bool all_wait_with(const Warp& warp, unsigned lanes, unsigned mask) {
  unsigned difference = 0;
  if (lanes == all_lanes) {  // the usual case, in a form that the compiler vectorises
    for (unsigned other : warp.masks) difference |= other ^ mask;
  } else {
    for (; lanes; lanes &= lanes - 1) difference |= warp.masks[__builtin_ctz(lanes)] ^ mask;
  }
  return !difference;
}

// The lanes at a warp intrinsic that all whom it names have reached.
unsigned lanes_to_release(const Warp& warp) {
  unsigned released = 0;
  for (unsigned left = warp.alive; left; left &= ~released) {
    unsigned mask = warp.masks[__builtin_ctz(left)];
    left &= left - 1;
    if (mask != at_barrier && all_wait_with(warp, mask & warp.alive, mask)) released |= mask & warp.alive;
  }
  return released;
}

// Whether the warp has ended or reached the barrier.
bool take_turn(Crew& crew) {
  for (unsigned round = 0; round < rounds_in_a_turn; ++round) {
    if (crew.linked != crew.runnable) link_runnable(crew);
    switch_fiber(&own_fiber, crew.first);
    if (all_wait_with(crew, crew.alive, at_barrier)) {
      crew.runnable = crew.alive;
      return true;
    }
    crew.runnable = lanes_to_release(crew);
    if (!crew.runnable)
      fail("deadlock: threads wait at a barrier or warp intrinsic that the others it names never reach");
    if (kernel->running) watch::on_release(crew, crew.runnable);
    memcpy(crew.delivered, crew.offered, sizeof crew.offered);
    crew.alive_at_release = crew.alive;
  }
  return false;
}

// Blocks.

void run_block() {
  unsigned warp_count = (block_threads + warp_size - 1) / warp_size;
  Crew* crew_of[max_warps];
  unsigned char sequence[max_warps];
  unsigned unstarted = low_bits(warp_count), alive = unstarted;
  while (alive) {  // from one barrier to the next
    sequencer.arrange(sequence, warp_count);
    for (unsigned moving = alive, i = 0; moving; i = i + 1 < warp_count ? i + 1 : 0) {
      unsigned warp = sequence[i], bit = 1u << warp;
      if (!(moving & bit)) continue;
      if (unstarted & bit) crew_of[warp] = begin_warp(warp);
      unstarted &= ~bit;
      if (take_turn(*crew_of[warp])) moving &= ~bit;
      if (crew_of[warp]->alive) continue;
      idle_crews[idle_count++] = crew_of[warp];
      alive &= ~bit;
    }
    if (kernel->running) watch::on_barrier();
    scheduler.counted_votes = scheduler.votes;
    scheduler.votes = 0;
  }
}

uint3 index_of(uint64_t number, uint3 size) {
  if (number < size.x) return {unsigned(number), 0, 0};  // spares most launches the divisions
  uint64_t row = number / size.x;
  return {unsigned(number % size.x), unsigned(row % size.y), unsigned(row / size.y)};
}

// Not inlined, so that no variable of its own lives across the caller's _setjmp.
__attribute__((noinline)) void run_grid(uint3 grid, const SharedMemory& shared) {
  sequencer.for_each(uint64_t(grid.x) * grid.y * grid.z, [&](uint64_t block) {
    *kernel->block_index = index_of(block, grid);
    shared.begin_block();
    if (kernel->running && !watch::detector.order.begin_block(*kernel->block_index))
      fail("no memory is left to watch for races");
    ticks_in_block = 0;
    run_block();
  });
}

// Faults, in a process that exists only to run kernels.

constexpr int ticks_to_limit = 8;

void on_signal(int number, siginfo_t* details, void*) {
  if (number == SIGVTALRM) {
    if (launching && (ticks_in_block = ticks_in_block + 1) > ticks_to_limit)
      fail("the block ran past the time limit. Is a loop endless, or waiting for a thread that has yet to run? "
           "If it is only slow, raise host_timeout, or --host-timeout after %%%%cuda");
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

// Returns null, or what went wrong. geometry.py has held the sizes to CUDA's limits.
EXPORT const char* labkit_launch(Kernel* launched, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned dynamic_bytes,
                                 void** arguments, Order order) {
  block_threads = block_x * block_y * block_z;
  if (!grid_x || !grid_y || !grid_z || !block_threads) return "Invalid launch: the grid or the block is empty.";

  kernel = launched;
  *kernel->scheduler = &scheduler;
  *kernel->grid_size = {grid_x, grid_y, grid_z};
  *kernel->block_size = {block_x, block_y, block_z};
  for (unsigned i = 0; i < block_threads; ++i) thread_indices[i] = index_of(i, *kernel->block_size);

  sequencer = Sequencer(order);
  sequencer.arrange(lane_sequence, warp_size);
  SharedMemory shared(*launched, dynamic_bytes, poisons[int(order)]);
  memset(&scheduler.poison, poisons[int(order)], sizeof scheduler.poison);
  scheduler.params = arguments;
  scheduler.votes = 0;
  crew_count = idle_count = 0;  // their fibers are in the last launch's kernel

  if (kernel->running) watch::begin({kernel, &scheduler, &shared, thread_indices});

  failure[0] = watch::race_text[0] = 0;
  ticks_in_block = 0;
  launching = true;
  if (!_setjmp(launcher)) run_grid(*kernel->grid_size, shared);
  launching = false;
  if (kernel->running) watch::describe_race();
  return failure[0] ? failure : shared.stray_write();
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

// The last launch's first race, or an empty string.
EXPORT const char* labkit_race() { return watch::race_text; }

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
