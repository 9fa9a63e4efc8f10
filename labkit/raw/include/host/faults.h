// What a GPU would fault on, and what a CPU cannot run, as errors that name the line.
#pragma once

extern "C" int printf(const char* format, ...);

#define NULL __null

#define assert(condition) \
  ((condition) ? void() : labkit::scheduler->fail("assertion `%s` failed, %s:%d", #condition, __FILE__, __LINE__))
#define __trap() labkit::scheduler->fail("__trap() was called, %s:%d", __FILE__, __LINE__)

// Every asm statement is rewritten to this. Other kernels of the same source still run.
#define LABKIT_INLINE_PTX(...)                                                                              \
  labkit::scheduler->fail("the host back end cannot run inline PTX, %s:%d. Run the kernel on a GPU, or give " \
                          "it a C++ alternative under #ifdef LABKIT_HOST", __FILE__, __LINE__)

// With -fsanitize=alignment the compiler tests every access, and calls these when one is misaligned.
namespace labkit {
struct AccessSite {
  const char* file;
  unsigned line, column;
  const void* type;
  unsigned char log2_alignment;
};
}  // namespace labkit

// The calls are added after unused functions are dropped.
extern "C" __attribute__((used, externally_visible, no_sanitize("alignment")))
void __ubsan_handle_type_mismatch_v1(void* data, void* address) {
  auto site = static_cast<const labkit::AccessSite*>(data);
  unsigned alignment = 1u << site->log2_alignment;
  labkit::scheduler->fail("misaligned address: an access that needs %u-byte alignment is %u bytes off, %s:%u",
                          alignment, unsigned(size_t(address) % alignment), site->file, site->line);
}

#ifdef __clang__
// compiler.py puts a call to this before each copy of a struct.
extern "C" __attribute__((used)) void labkit_check_copy(const void* address, unsigned alignment) {
  if (unsigned excess = size_t(address) % alignment)
    labkit::scheduler->fail("misaligned address: an access that needs %u-byte alignment is %u bytes off", alignment,
                            excess);
}

extern "C" void __ubsan_handle_alignment_assumption(labkit::AccessSite* site, size_t, size_t alignment, size_t) {
  labkit::scheduler->fail("misaligned address: it is assumed to be %zu-byte aligned, %s:%u", alignment, site->file,
                          site->line);
}
#endif
