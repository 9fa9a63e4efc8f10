// What a kernel's library and the scheduler know of each other.
#pragma once

#include "fiber.h"

struct uint3 {
  unsigned x, y, z;
};

namespace labkit {

constexpr unsigned warp_size = 32, max_threads = 1024;
constexpr unsigned max_dynamic_shared = 227 * 1024;
constexpr unsigned shared_margin = 8192;  // bytes beside shared memory, which no kernel may write
constexpr unsigned at_barrier = 0;        // in place of a mask, since no warp intrinsic has an empty one

struct Warp {
  unsigned long long offered[warp_size];    // by the lanes that wait
  unsigned long long delivered[warp_size];  // what was on offer when the running lanes were released
  unsigned masks[warp_size];                // whom each lane waits for
  unsigned alive;
  unsigned alive_at_release;
  const uint3* indices;  // each lane's threadIdx
};

struct alignas(64) Lane : Fiber {
  Fiber* next;  // the next lane that can run, or the scheduler
  Warp* warp;
  char* stack_top;
  uint3 index;
  unsigned number;
};

struct Scheduler {
  void (*fail)(const char* format, ...);  // ends the launch
  Fiber* (*switch_fiber)(Fiber* from, Fiber* to);
  void** params;
  unsigned long long poison;  // stands for an undefined value; its bytes are all the same
  int votes;                  // cast at the barrier that threads are reaching
  int counted_votes;          // of the barrier that they last left

  // For a kernel that is watched for races. See race_hooks.h.
  void (*on_load)(const void* address);
  void (*on_store)(const void* address, __SIZE_TYPE__ bytes);
  void (*on_fence)(bool is_device_wide);
  void (*begin_atomic)(const void* address, unsigned bytes);
  void (*end_atomic)(bool is_exchange);
  bool has_fenced;  // until then, no load can order anything
};

struct Margins {
  unsigned char *before, *after;
};

struct Kernel {
  void (*run_lane)(Fiber* lane);  // runs one thread after another, and never returns
  uint3 *thread_index, *block_index, *block_size, *grid_size;
  unsigned char* dynamic_shared;
  Margins (*static_margins)();
  Scheduler** scheduler;
  Lane** running;                 // null unless the kernel is watched for races
  long static_start, static_end;  // counted from the margin before; the scheduler finds them
};

}  // namespace labkit
