// A NumPy memory handler (NEP 49) that puts each array between guard bands, and poisons it.
// GUARD_BYTES, BAND_VALUES and MOST_CACHED are defined by the build, and mean what they do in blocks.py.
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "numpy_handler.h"

namespace {

// One thread's call of an impl.
struct Call {
  int poison;
  uint64_t first_serial;
  int64_t stray[3];  // a StrayWrite, or zeros
};

// It lies before the first band. Its size keeps malloc's alignment.
struct alignas(16) Block {
  Block *older, *newer;
  Call* call;  // that watches it, if one does
  uint64_t serial;
  size_t nbytes;
  unsigned char band;

  unsigned char* array() { return reinterpret_cast<unsigned char*>(this + 1) + GUARD_BYTES; }
};
constexpr size_t OVERHEAD = sizeof(Block) + 2 * GUARD_BYTES;

thread_local Call call;
Block* newest;
uint64_t next_serial;
pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

struct Lock {
  Lock() { pthread_mutex_lock(&mutex); }
  ~Lock() { pthread_mutex_unlock(&mutex); }
};

Block* block_of(void* array) {
  return reinterpret_cast<Block*>(static_cast<unsigned char*>(array) - GUARD_BYTES) - 1;
}

void watch(Block* block) {
  block->call = &call;
  block->band = call.poison + 1 + block->serial % BAND_VALUES;
  memset(block->array() - GUARD_BYTES, block->band, GUARD_BYTES);
  memset(block->array() + block->nbytes, block->band, GUARD_BYTES);
}

void examine(Block* block, bool is_freed) {
  const int64_t starts[] = {-GUARD_BYTES, int64_t(block->nbytes)};
  for (int64_t offset : starts) {
    const unsigned char* band = block->array() + offset;
    const bool is_intact = band[0] == block->band && !memcmp(band, band + 1, GUARD_BYTES - 1);
    if (is_intact || call.stray[2] || call.stray[1]) continue;
    while (block->array()[offset] == block->band) ++offset;
    call.stray[0] = is_freed ? 0 : reinterpret_cast<int64_t>(block->array());  // an output may get the address
    call.stray[1] = block->nbytes;
    call.stray[2] = offset;
  }
}

void* allocate(size_t nbytes, bool zeroed) {
  if (nbytes > SIZE_MAX - OVERHEAD) return nullptr;
  auto* block = static_cast<Block*>(zeroed ? calloc(1, nbytes + OVERHEAD) : malloc(nbytes + OVERHEAD));
  if (!block) return nullptr;
  if (!zeroed) memset(block->array(), call.poison, nbytes);
  Lock lock;
  block->older = newest;
  block->newer = nullptr;
  block->serial = next_serial++;
  block->nbytes = nbytes;
  if (newest) newest->newer = block;
  newest = block;
  watch(block);
  return block->array();
}

void* guarded_malloc(void*, size_t nbytes) { return allocate(nbytes, false); }

void* guarded_calloc(void*, size_t count, size_t size) {
  size_t nbytes;
  return __builtin_mul_overflow(count, size, &nbytes) ? nullptr : allocate(nbytes, true);
}

void guarded_free(void*, void* array, size_t) {
  if (!array) return;
  Block* block = block_of(array);
  Lock lock;
  if (block->call == &call) examine(block, true);
  if (block->older) block->older->newer = block->newer;
  (block->newer ? block->newer->older : newest) = block->older;
  free(block);
}

void* guarded_realloc(void*, void* array, size_t nbytes) {
  void* moved = allocate(nbytes, false);
  if (moved && array) {
    const size_t before = block_of(array)->nbytes;
    memcpy(moved, array, before < nbytes ? before : nbytes);
    guarded_free(nullptr, array, before);
  }
  return moved;
}

Handler handler = {"labkit_guarded", 1, nullptr, guarded_malloc, guarded_calloc, guarded_realloc, guarded_free};

}  // namespace

Handler* labkit_handler(const Handler*) { return &handler; }

EXPORT void labkit_begin(int poison) {
  Lock lock;
  call = {poison, next_serial, {}};
  int cached = 0;
  for (Block* block = newest; block && cached < MOST_CACHED; block = block->older, ++cached) {
    if (!block->call) watch(block);
  }
}

EXPORT void labkit_end(int64_t* stray) {
  Lock lock;
  for (Block* block = newest; block; block = block->older) {
    if (block->call != &call) continue;
    examine(block, false);
    block->call = nullptr;
  }
  memcpy(stray, call.stray, sizeof call.stray);
}

EXPORT bool labkit_holds(const unsigned char* address) {
  Lock lock;
  for (Block* block = newest; block && block->serial >= call.first_serial; block = block->older) {
    if (block->array() <= address && address < block->array() + block->nbytes) return true;
  }
  return false;
}
