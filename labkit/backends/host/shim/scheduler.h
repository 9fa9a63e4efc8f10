// What a kernel's library and the scheduler know of each other.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

namespace labkit {

constexpr unsigned max_dynamic_shared = 227 * 1024;

struct WarpResult {
  unsigned long long value;  // the source lane's
  unsigned ballot;           // the lanes whose value was not zero
  unsigned lanes;            // the lanes that took part
};

struct BarrierResult {
  int votes, threads;
};

struct Scheduler {
  BarrierResult (*sync_block)(bool vote);
  WarpResult (*sync_warp)(unsigned mask, unsigned long long value, unsigned source_lane);
  void (*fail)(const char* format, ...);  // ends the launch
};

struct Kernel {
  void (*run_thread)(void** params);
  uint3 *thread_index, *block_index, *block_size, *grid_size;
  unsigned char* dynamic_shared;
  const Scheduler** scheduler;
};

}  // namespace labkit
