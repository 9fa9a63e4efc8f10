// NumPy's own memory handler, which refuses to go past a budget for each thread.
#include "numpy_handler.h"

namespace {

const Handler* inner;
thread_local int64_t left;

void* counted(void* array, size_t nbytes) {
  if (array) left -= nbytes;
  return array;
}

void* limited_malloc(void*, size_t nbytes) {
  return double(nbytes) > left ? nullptr : counted(inner->malloc(inner->context, nbytes), nbytes);
}

void* limited_calloc(void*, size_t count, size_t size) {
  return double(count) * size > left ? nullptr : counted(inner->calloc(inner->context, count, size), count * size);
}

// The old size is not given, so the array counts twice.
void* limited_realloc(void*, void* array, size_t nbytes) {
  return double(nbytes) > left ? nullptr : counted(inner->realloc(inner->context, array, nbytes), nbytes);
}

void limited_free(void*, void* array, size_t nbytes) {
  left += nbytes;
  inner->free(inner->context, array, nbytes);
}

Handler handler = {"labkit_limited", 1, nullptr, limited_malloc, limited_calloc, limited_realloc, limited_free};

}  // namespace

Handler* labkit_handler(const Handler* numpys_own) {
  inner = numpys_own;
  return &handler;
}

EXPORT void labkit_allow(int64_t nbytes) { left = nbytes; }
