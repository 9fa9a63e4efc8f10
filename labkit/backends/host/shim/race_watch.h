// Hands what a watched kernel's hooks report to the race detector. Part of the scheduler.
#pragma once

#include <stdio.h>

#include "race_detector.h"
#include "shared_memory.h"
#include "stacks.h"

namespace labkit::watch {

struct Launch {
  const Kernel* kernel;
  Scheduler* scheduler;
  const SharedMemory* shared;
  const uint3* thread_indices;
};

Launch launch;
RaceDetector detector;
char race_text[256];
Access atomic_access;  // has no bytes outside an atomic
unsigned char before_atomic[16];

bool is_within(const void* address, const void* start, size_t bytes) { return size_t(address) - size_t(start) < bytes; }

// Has no bytes if the memory is the thread's own, or the shim's.
Access access_to(const void* address, size_t bytes) {
  if (is_within(address, launch.scheduler, sizeof(Scheduler))) return {};
  const Lane* lane = *launch.kernel->running;
  if (is_within(address, lane->stack_top - stack_bytes, stack_bytes)) return {};
  auto start = static_cast<const unsigned char*>(address);
  unsigned thread = lane->warp->indices - launch.thread_indices + lane->number;
  return {start, bytes, thread, launch.shared->offset_of(start) >= 0};
}

void on_load(const void* address) {
  if (atomic_access.bytes) return;
  if (Access access = access_to(address, 1); access.bytes) detector.load(access);
}

void on_store(const void* address, size_t bytes) {
  if (atomic_access.bytes) return;
  detector.judge_last_store();
  if (Access access = access_to(address, bytes); access.bytes) detector.before_store(access);
}

void on_fence(bool is_device_wide) {
  launch.scheduler->has_fenced = true;
  detector.order.fence(is_device_wide);
}

void begin_atomic(const void* address, unsigned bytes) {
  detector.judge_last_store();
  atomic_access = access_to(address, bytes < sizeof before_atomic ? bytes : sizeof before_atomic);
  memcpy(before_atomic, address, atomic_access.bytes);
}

void end_atomic(bool is_exchange) {
  if (atomic_access.bytes) detector.after_atomic(atomic_access, before_atomic, is_exchange);
  atomic_access = {};
}

void begin(const Launch& next) {
  launch = next;
  launch.scheduler->on_load = on_load;
  launch.scheduler->on_store = on_store;
  launch.scheduler->on_fence = on_fence;
  launch.scheduler->begin_atomic = begin_atomic;
  launch.scheduler->end_atomic = end_atomic;
  launch.scheduler->has_fenced = false;
  detector.begin_launch();
}

void on_release(const Warp& warp, unsigned lanes) {
  while (lanes) {
    unsigned mask = warp.masks[__builtin_ctz(lanes)];
    detector.order.warp_barrier((warp.indices - launch.thread_indices) / warp_size, mask);
    lanes &= ~mask;
  }
}

// Also ends a block, whose shared memory is about to be overwritten.
void on_barrier() {
  detector.judge_last_store();
  detector.order.barrier();
}

// As JSON, for races.py to put into words.
void describe_race() {
  const Race& race = detector.race;
  if (!race.address) return;
  char writers[2][96];
  for (unsigned i = 0; i < 2; ++i) {
    Writer writer = i ? race.second : race.first;
    uint3 block = detector.order.block_at(writer.stamp.time).index;
    uint3 thread = launch.thread_indices[writer.stamp.thread];
    snprintf(writers[i], sizeof writers[i], "[[%u, %u, %u], [%u, %u, %u], %d]", block.x, block.y, block.z, thread.x,
             thread.y, thread.z, writer.is_atomic);
  }
  long offset = launch.shared->offset_of(race.address);
  bool is_dynamic = is_within(race.address, launch.kernel->dynamic_shared, max_dynamic_shared);
  const char* space = offset < 0 ? "global" : is_dynamic ? "dynamic shared" : "static shared";
  snprintf(race_text, sizeof race_text, R"({"writers": [%s, %s], "space": "%s", "offset": %ld})", writers[0],
           writers[1], space, offset < 0 ? long(race.address) : offset);
}

}  // namespace labkit::watch
