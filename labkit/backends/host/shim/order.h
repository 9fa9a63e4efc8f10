// The sequence in which blocks, warps and lanes run. Part of the scheduler.
#pragma once

#include <stdint.h>

namespace labkit {

enum class Order { forward, reverse, shuffled };  // as ORDERS in order.py

class Sequencer {
 public:
  explicit Sequencer(Order order = Order::forward) : order(order) {}

  // Fills `sequence` with the numbers below `count`. A shuffle differs from call to call, but not between launches.
  void arrange(unsigned char* sequence, unsigned count) {
    for (unsigned i = 0; i < count; ++i) sequence[i] = order == Order::reverse ? count - 1 - i : i;
    if (order != Order::shuffled) return;
    for (unsigned i = 1; i < count; ++i) {
      unsigned other = random_below(i + 1);
      sequence[i] = sequence[other];
      sequence[other] = i;
    }
  }

  // Visits each number below `count` once. There may be too many for a table.
  template <class Visit>
  void for_each(uint64_t count, Visit visit) const {
    unsigned bits = 64 - __builtin_clzll(count);
    for (uint64_t i = 0; i < count; ++i) {
      uint64_t number = order == Order::reverse ? count - 1 - i : i;
      if (order == Order::shuffled) {
        do number = scramble(number, bits);
        while (number >= count);
      }
      visit(number);
    }
  }

 private:
  static constexpr uint64_t multiplier = 0x9E3779B97F4A7C15;

  // One to one on the numbers of this many bits.
  static uint64_t scramble(uint64_t number, unsigned bits) {
    for (unsigned round = 1; round <= 3; ++round) {
      number = (number * multiplier + round) & ~uint64_t(0) >> (64 - bits);
      number ^= number >> (bits + 1) / 2;
    }
    return number;
  }

  unsigned random_below(unsigned limit) {
    state = state * multiplier + 1;
    return (state >> 32) * limit >> 32;
  }

  Order order;
  uint64_t state = 1;
};

}  // namespace labkit
