// Which earlier writes are ordered before what a thread does now. Part of the scheduler.
//
// One clock serves the grid, and ticks at each barrier, warp intrinsic and fence. Barriers and warp intrinsics
// are followed for each thread. Fences are followed only for each block: that may miss a race, but invents none.
#pragma once

#include <stdint.h>
#include <stdlib.h>

#include "scheduler.h"

namespace labkit {

using Time = uint64_t;  // never set back, so whatever an earlier launch left is in the past

struct Stamp {
  Time time : 54;
  uint64_t thread : 10;  // its rank in the block
};

class HappensBefore {
 public:
  struct Block {
    uint3 index;
    Time start, device_fence;
  };

  Time now, launch_start, block_start;
  Time last_fence;  // in this block, or 0

  void begin_launch() {
    launch_start = ++now;
    block_count = 0;
  }

  // False if there is no memory left.
  bool begin_block(uint3 index) {
    if (block_count == capacity) {
      void* grown = realloc(blocks, (2 * capacity + 1) * sizeof(Block));
      if (!grown) return false;
      blocks = static_cast<Block*>(grown);
      capacity = 2 * capacity + 1;
    }
    block_start = ++now;
    blocks[block_count++] = {index, block_start, 0};
    last_fence = acquired = 0;
    barrier();
    return true;
  }

  void barrier() { last_barrier = ++now; }

  void warp_barrier(unsigned warp, unsigned mask) {
    ++now;
    if (mask == ~0u) {
      last_warp_barrier[warp] = now;
      return;
    }
    Time(*known)[warp_size] = known_of_lanes + warp * warp_size;
    Time joined[warp_size] = {};
    for (unsigned lanes = mask; lanes; lanes &= lanes - 1) {
      unsigned lane = __builtin_ctz(lanes);
      for (unsigned other = 0; other < warp_size; ++other) joined[other] = later(joined[other], known[lane][other]);
      joined[lane] = now;
    }
    for (; mask; mask &= mask - 1) __builtin_memcpy(known[__builtin_ctz(mask)], joined, sizeof joined);
  }

  void fence(bool is_device_wide) {
    last_fence = ++now;
    if (is_device_wide) blocks[block_count - 1].device_fence = now;
  }

  // The block has read a value that was written after the fence of this time.
  void acquire(Time fence) { acquired = later(acquired, fence); }

  // Whether this block has had a barrier or a fence since then.
  bool has_waited_since(Time time) const { return time >= block_start && time < later(last_barrier, last_fence); }

  bool is_ordered(Stamp write, unsigned thread) const {
    Time time = write.time;
    if (time < block_start) return time < acquired && time < block_at(time).device_fence;
    if (write.thread == thread || time < last_barrier || time < acquired) return true;
    if (write.thread / warp_size != thread / warp_size) return false;
    return time < last_warp_barrier[thread / warp_size] || time < known_of_lanes[thread][write.thread % warp_size];
  }

  const Block& block_at(Time time) const {
    size_t low = 0, high = block_count;
    while (high - low > 1) {
      size_t middle = (low + high) / 2;
      (blocks[middle].start <= time ? low : high) = middle;
    }
    return blocks[low];
  }

  static Time later(Time a, Time b) { return a > b ? a : b; }

 private:
  Time last_barrier, acquired;
  Time last_warp_barrier[max_threads / warp_size];
  Time known_of_lanes[max_threads][warp_size];  // from barriers of part of a warp
  Block* blocks;
  size_t block_count, capacity;
};

}  // namespace labkit
