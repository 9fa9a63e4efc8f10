// Finds two unordered writes of different values to one byte, unless both are atomic. Part of the scheduler.
//
// A hook is called before its store. So a store that has a rival is only noted, with the bytes that it will
// replace, and is judged before the next store.
#pragma once

#include "happens_before.h"
#include "same_value.h"
#include "shadow.h"

namespace labkit {

struct Writer {
  Stamp stamp;
  bool is_atomic;
};

struct Race {
  const unsigned char* address;  // null if there is none
  Writer first, second;
};

// A thread's access to global or shared memory.
struct Access {
  const unsigned char* address;
  size_t bytes;
  unsigned thread;
  bool is_shared;
};

class RaceDetector {
 public:
  HappensBefore order;
  Race race;  // the first of the launch

  void begin_launch() {
    order.begin_launch();
    stores.clear();
    atomics.clear();
    flags.clear();
    race = {};
    has_lost_a_flag = false;
    noted.bytes = 0;
  }

  void load(const Access& access) { acquire(access, order.now); }

  void before_store(const Access& access) {
    bool is_handed_over = was_awaited(access);
    Stamp own = {order.now, access.thread};
    Stamp *store = nullptr, *atomic = nullptr;
    for (size_t i = 0; i < access.bytes; ++i) {
      uintptr_t address = uintptr_t(access.address + i);
      if (!i || address % stores.page_bytes == 0) {
        store = stores.cover(address);
        atomic = atomics.find(address);
      }
      if (!is_handed_over && atomic && is_rival(*atomic, access)) note(access, i, {*atomic, true});
      // A rival's stamp stays: if the values agree, it is still a rival of this thread's next store.
      if (!is_handed_over && store && is_rival(*store, access)) note(access, i, {*store, false});
      else if (store) *store = own;
      if (store) ++store;
      if (atomic) ++atomic;
    }
    release(access, 0);
  }

  void judge_last_store() {
    if (!noted.bytes) return;
    if (!is_same_value(replaced, noted.address, noted.bytes)) {
      for (size_t i = 0; i < noted.bytes; ++i)
        if (rivals[i].stamp.time && replaced[i] != noted.address[i]) report(noted.address + i, rivals[i], noted_writer);
    }
    noted.bytes = 0;
  }

  // An atomic that changes nothing only polls. An exchange may take a lock that a plain store released.
  void after_atomic(const Access& access, const unsigned char* old, bool is_exchange) {
    bool has_changed = memcmp(old, access.address, access.bytes);
    if (is_exchange || !has_changed) acquire(access, order.block_start);
    if (!has_changed) return;
    Stamp own = {order.now, access.thread};
    // An atomic is aligned, so it lies in one page.
    Stamp *store = stores.find(uintptr_t(access.address)), *atomic = atomics.cover(uintptr_t(access.address));
    if (store && was_awaited(access)) memset(store, 0, access.bytes * sizeof(Stamp));
    for (size_t i = 0; i < access.bytes; ++i) {
      bool is_written = old[i] != access.address[i];  // a narrow atomic is often built on a wider atomicCAS
      if (is_written && store && is_rival(store[i], access)) report(access.address + i, {store[i], false}, {own, true});
      // Only the latest atomic counts, so the thread that finds a counter full may reset it.
      if (atomic && (is_written || atomic[i].time >= birth(access))) atomic[i] = own;
    }
    release(access, acquire(access, order.now));
  }

 private:
  // Any value that is written after a fence may be a flag, for which another thread waits.
  struct Flag {
    Time fence;
    Time first_read;  // by the latest block to read this value
  };

  // Earlier stamps are of another launch, or of another block's shared memory.
  Time birth(const Access& access) const { return access.is_shared ? order.block_start : order.launch_start; }

  bool is_rival(Stamp write, const Access& access) const {
    return write.time >= birth(access) && !order.is_ordered(write, access.thread);
  }

  Flag* flag_at(const Access& access) {
    Flag* flag = flags.find(uintptr_t(access.address));
    return flag && flag->fence >= birth(access) ? flag : nullptr;
  }

  // Returns the time of the flag's fence, or 0.
  Time acquire(const Access& access, Time read) {
    Flag* flag = flag_at(access);
    if (!flag) return 0;
    order.acquire(flag->fence);
    if (flag->first_read < order.block_start || read < flag->first_read) flag->first_read = read;
    return flag->fence;
  }

  void release(const Access& access, Time earlier_fence) {
    Time fence = HappensBefore::later(order.last_fence, earlier_fence);
    uintptr_t address = uintptr_t(access.address);
    if (Flag* flag = fence ? flags.cover(address) : flags.find(address)) *flag = {fence, 0};
    else if (fence) has_lost_a_flag = true;
  }

  // A thread that has waited for a flag may overwrite it. `+=` reads it too, but has no fence before its store.
  bool was_awaited(const Access& access) {
    Flag* flag = flag_at(access);
    return flag && order.has_waited_since(flag->first_read);
  }

  void note(const Access& access, size_t byte, Writer rival) {
    if (!noted.bytes) {
      noted = access;
      noted_writer = {{order.now, access.thread}, false};
      if (noted.bytes > max_noted) noted.bytes = max_noted;
      memcpy(replaced, access.address, noted.bytes);
      memset(rivals, 0, noted.bytes * sizeof(Writer));
    }
    if (byte < noted.bytes) rivals[byte] = rival;
  }

  void report(const unsigned char* address, Writer first, Writer second) {
    if (!race.address && !has_lost_a_flag) race = {address, first, second};
  }

  static constexpr size_t max_noted = 1024;

  Shadow<Stamp> stores, atomics;
  Shadow<Flag> flags;
  bool has_lost_a_flag;  // from then on, writes may be ordered though they do not seem so
  Access noted;
  Writer noted_writer;
  unsigned char replaced[max_noted];
  Writer rivals[max_noted];
};

}  // namespace labkit
