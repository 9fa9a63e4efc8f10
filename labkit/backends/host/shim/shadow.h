// A cell for each byte of the memory that a launch writes. Part of the scheduler.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

namespace labkit {

// It covers the first 8 MiB that it is asked for. Pages are reused as they are, so a new cell may hold
// what an earlier launch left in it.
template <class Cell>
class Shadow {
 public:
  void clear() {
    if (used) memset(table, 0, sizeof table);
    used = 0;
  }

  // Null if the byte is not covered.
  Cell* find(uintptr_t address) {
    Cell* cells = used ? entry_for(address).cells : nullptr;
    return cells ? cells + address % page_bytes : nullptr;
  }

  // Null if there is no room left.
  Cell* cover(uintptr_t address) {
    Entry& entry = entry_for(address);
    if (!entry.cells) {
      if (used == max_pages) return nullptr;
      if (!pages[used]) pages[used] = static_cast<Cell*>(calloc(page_bytes, sizeof(Cell)));
      if (!pages[used]) return nullptr;
      entry = {address / page_bytes, pages[used++]};
    }
    return entry.cells + address % page_bytes;
  }

  static constexpr unsigned page_bytes = 1024;  // the cells of a page are adjacent

 private:
  static constexpr unsigned table_bits = 14, table_size = 1 << table_bits, max_pages = table_size / 2;

  struct Entry {
    uintptr_t page;
    Cell* cells;
  };

  Entry& entry_for(uintptr_t address) {
    uint64_t page = address / page_bytes, slot = page * 0x9E3779B97F4A7C15 >> (64 - table_bits);
    while (table[slot].cells && table[slot].page != page) slot = (slot + 1) % table_size;
    return table[slot];
  }

  Entry table[table_size];
  Cell* pages[max_pages];
  unsigned used;
};

}  // namespace labkit
