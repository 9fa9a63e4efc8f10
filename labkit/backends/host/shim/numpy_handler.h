// What NumPy asks of a memory handler (NEP 49).
#pragma once
#include <stddef.h>
#include <stdint.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

// PyDataMem_Handler, version 1.
struct Handler {
  char name[127];
  uint8_t version;
  void* context;
  void* (*malloc)(void*, size_t);
  void* (*calloc)(void*, size_t, size_t);
  void* (*realloc)(void*, void*, size_t);
  void (*free)(void*, void*, size_t);
};

// An array is freed by the handler that made it, perhaps as Python ends. So neither of these is Python's.
EXPORT Handler* labkit_handler(const Handler* numpys_own);
EXPORT const char* labkit_capsule_name() { return "mem_handler"; }
