// Gives a fiber its stack and its first function. Part of the scheduler.
#pragma once

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "fiber.h"

namespace labkit {

constexpr size_t stack_bytes = 640 << 10;  // a GPU thread may have 512 KiB of local memory
constexpr size_t stack_guard_bytes = 64 << 10;

// The top of a new stack, or null. The tops are staggered, or they would all share a set of the cache and the TLB.
inline char* new_stack(unsigned lane) {
  size_t bytes = stack_guard_bytes + stack_bytes + sysconf(_SC_PAGESIZE);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  mprotect(memory, stack_guard_bytes, PROT_NONE);
  return static_cast<char*>(memory) + bytes - lane * 128;
}

#ifdef LABKIT_PORTABLE_FIBERS

// ucontext gives a fiber its stack; _setjmp switches, because swapcontext makes a system call.

inline Fiber* starting_fiber;
inline void (*starting_function)(Fiber*);

inline void start_fiber(Fiber* fiber, char* stack_top, void (*function)(Fiber*)) {
  auto context = reinterpret_cast<ucontext_t*>(stack_top) - 1;
  getcontext(context);
  context->uc_stack.ss_sp = stack_top - stack_bytes;
  context->uc_stack.ss_size = stack_bytes - sizeof *context;
  context->uc_link = nullptr;
  starting_function = function;  // a launch has only one
  makecontext(context, [] { starting_function(starting_fiber); }, 0);
  fiber->start = context;
}

inline Fiber* switch_fiber(Fiber* from, Fiber* to) {
  jmp_buf here;
  from->resume = &here;
  if (_setjmp(here)) return from;
  if (auto context = static_cast<ucontext_t*>(to->start)) {
    to->start = nullptr;
    starting_fiber = to;
    setcontext(context);
  }
  _longjmp(*static_cast<jmp_buf*>(to->resume), 1);
}

#else

// The stack is left as a call would leave it, and a switch has the fiber in the first argument's register.
inline void start_fiber(Fiber* fiber, char* stack_top, void (*function)(Fiber*)) {
  *fiber = {stack_top - sizeof(void*), nullptr, reinterpret_cast<void*>(function)};
}

#endif

}  // namespace labkit
