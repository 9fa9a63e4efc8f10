// Switching between stacks. A row kernel does little else, so on x86-64 a switch is a few inline instructions.
#pragma once

// The assembly must name every register, so a build that has more of them takes the portable way.
#if !defined(__x86_64__) || defined(__AVX512F__) || defined(__APX_F__)
#define LABKIT_PORTABLE_FIBERS 1
#endif

// For the scheduler's own data, which needs no check of its alignment.
#define LABKIT_HOT inline __attribute__((always_inline, no_sanitize("alignment")))

namespace labkit {

#ifdef LABKIT_PORTABLE_FIBERS

struct Fiber {
  void* start;   // a ucontext_t, until the fiber has run
  void* resume;  // a jmp_buf
};

#else

struct Fiber {
  void *stack, *frame, *resume;
};

// Returns `from`, once something switches back to it. The compiler saves just the registers that are live.
LABKIT_HOT Fiber* switch_fiber(Fiber* from, Fiber* to) {
  asm volatile(
      "leaq 1f(%%rip), %%rax\n"
      "movq %%rsp, (%%rsi)\n"
      "movq %%rbp, 8(%%rsi)\n"
      "movq %%rax, 16(%%rsi)\n"
      "movq (%%rdi), %%rsp\n"
      "movq 8(%%rdi), %%rbp\n"
      "jmpq *16(%%rdi)\n"
      "1:"
      : "+S"(from), "+D"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
        "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14",
        "xmm15", "st", "st(1)", "st(2)", "st(3)", "st(4)", "st(5)", "st(6)", "st(7)", "cc", "memory");
  return to;
}

#endif

}  // namespace labkit
