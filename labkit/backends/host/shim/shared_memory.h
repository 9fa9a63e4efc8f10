// Poisons a kernel's shared memory, and watches the margins beside it. Part of the scheduler.
//
// `__shared__` means thread_local, so static shared memory is the library's TLS segment. A named section would
// not do: g++ ignores the name within a template.
#pragma once

#include <string.h>
#ifdef __ELF__
#include <link.h>
#endif

#include "scheduler.h"

namespace labkit {

class SharedMemory {
 public:
  SharedMemory(Kernel& kernel, unsigned dynamic_bytes, unsigned char poison)
      : margins(kernel.static_margins()), poison(poison) {
    if (!kernel.static_end) find_segment(kernel);
    unsigned char* low = margins.before < margins.after ? margins.before : margins.after;
    unsigned char* high = margins.before < margins.after ? margins.after : margins.before;
    dynamic_margin = kernel.dynamic_shared + dynamic_bytes;
    add(kernel.dynamic_shared, dynamic_margin);
    if (kernel.static_end) {
      add(margins.before + kernel.static_start, low);
      add(low + shared_margin, high);
      add(high + shared_margin, margins.before + kernel.static_end);
    }
    memset(low, poison, shared_margin);
    memset(high, poison, shared_margin);
    memset(dynamic_margin, poison, shared_margin);
  }

  void begin_block() const {
    for (unsigned i = 0; i < range_count; ++i) memset(ranges[i].start, poison, ranges[i].bytes);
  }

  // Null, or what went wrong.
  const char* stray_write() const {
    if (!is_intact(dynamic_margin))
      return "It wrote past the end of its dynamic shared memory. Give the size in bytes, as in "
             "kernel[grid, block, shared_bytes].";
    if (!is_intact(margins.before) || !is_intact(margins.after)) return "It wrote outside a __shared__ array.";
    return nullptr;
  }

  // The address's offset in the static or the dynamic shared memory, or -1.
  long offset_of(const unsigned char* address) const {
    for (unsigned i = 0; i < range_count; ++i)
      if (size_t(address - ranges[i].start) < ranges[i].bytes) return address - ranges[i].start;
    return -1;
  }

 private:
  void add(unsigned char* start, unsigned char* end) {
    if (start < end) ranges[range_count++] = {start, size_t(end - start)};
  }

  bool is_intact(const unsigned char* margin) const {
    return margin[0] == poison && !memcmp(margin, margin + 1, shared_margin - 1);
  }

  static void find_segment(Kernel& kernel) {
#ifdef __ELF__
    auto visit = [](dl_phdr_info* library, size_t, void* data) {
      Kernel& kernel = *static_cast<Kernel*>(data);
      long start = long(library->dlpi_tls_data) - long(kernel.static_margins().before);
      for (unsigned i = 0; i < library->dlpi_phnum; ++i) {
        long end = start + long(library->dlpi_phdr[i].p_memsz);
        if (library->dlpi_phdr[i].p_type != PT_TLS || start > 0 || end <= 0) continue;
        kernel.static_start = start;
        kernel.static_end = end;
        return 1;
      }
      return 0;
    };
    dl_iterate_phdr(visit, &kernel);
#endif
  }

  struct Range {
    unsigned char* start;
    size_t bytes;
  };

  Margins margins;
  unsigned char poison;
  unsigned char* dynamic_margin;
  Range ranges[4];
  unsigned range_count = 0;
};

}  // namespace labkit
