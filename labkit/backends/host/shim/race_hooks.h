// What -fsanitize=thread calls before each access. These stand in for its runtime, which knows no CUDA threads.
#pragma once

// The calls are added after unused functions are dropped.
#define LABKIT_HOOK \
  extern "C" __attribute__((used, externally_visible, noinline, no_sanitize("thread", "alignment")))

// There is no scheduler yet while the library's variables are initialised.
#define LABKIT_ON_LOAD(address) \
  if (labkit::scheduler && labkit::scheduler->has_fenced) labkit::scheduler->on_load(address)
#define LABKIT_ON_STORE(address, bytes) \
  if (labkit::scheduler) labkit::scheduler->on_store(address, bytes)

#define LABKIT_HOOKS(kind, bytes)                                                   \
  LABKIT_HOOK void __tsan_##kind##read##bytes(void* at) { LABKIT_ON_LOAD(at); } \
  LABKIT_HOOK void __tsan_##kind##write##bytes(void* at) { LABKIT_ON_STORE(at, bytes); }
LABKIT_HOOKS(, 1) LABKIT_HOOKS(, 2) LABKIT_HOOKS(, 4) LABKIT_HOOKS(, 8) LABKIT_HOOKS(, 16)
LABKIT_HOOK void __tsan_vptr_update(void*, void*) {}
LABKIT_HOOK void __tsan_func_entry(void*) {}
LABKIT_HOOK void __tsan_init() {}

// The compiler leaves calls of memcpy and memset to the runtime. Clang copies every struct by such a call.
// `volatile` keeps these loops from becoming calls of themselves.
LABKIT_HOOK void* memcpy(void* to, const void* from, size_t bytes) noexcept {
  LABKIT_ON_LOAD(from);
  LABKIT_ON_STORE(to, bytes);
  for (size_t i = 0; i < bytes; ++i) static_cast<volatile char*>(to)[i] = static_cast<const char*>(from)[i];
  return to;
}
LABKIT_HOOK void* memset(void* to, int value, size_t bytes) noexcept {
  LABKIT_ON_STORE(to, bytes);
  for (size_t i = 0; i < bytes; ++i) static_cast<volatile char*>(to)[i] = value;
  return to;
}

#ifdef __clang__
LABKIT_HOOKS(unaligned_, 2) LABKIT_HOOKS(unaligned_, 4) LABKIT_HOOKS(unaligned_, 8) LABKIT_HOOKS(unaligned_, 16)
LABKIT_HOOK void __tsan_vptr_read(void*) {}
LABKIT_HOOK void __tsan_func_exit() {}
LABKIT_HOOK void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes); }
LABKIT_HOOK void* __tsan_memset(void* to, int value, size_t bytes) { return memset(to, value, bytes); }
LABKIT_HOOK void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  LABKIT_ON_STORE(to, bytes);
  return __builtin_memmove(to, from, bytes);
}
#else
LABKIT_HOOK void __tsan_func_exit(void*) {}
LABKIT_HOOK void __tsan_read_range(void* at, size_t) { LABKIT_ON_LOAD(at); }
LABKIT_HOOK void __tsan_write_range(void* at, size_t bytes) { LABKIT_ON_STORE(at, bytes); }
#endif

#undef LABKIT_HOOKS
#undef LABKIT_ON_STORE
#undef LABKIT_ON_LOAD
#undef LABKIT_HOOK
