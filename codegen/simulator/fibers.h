// Coroutines with stacks of their own. Only the first entry to one makes system calls.
#pragma once
#include <stddef.h>
#include <ucontext.h>

// These are null unless AddressSanitizer is linked in.
extern "C" {
__attribute__((weak)) void __sanitizer_start_switch_fiber(void** saved, const void* bottom, size_t bytes);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void* saved, const void** bottom, size_t* bytes);
__attribute__((weak)) void __asan_poison_memory_region(const volatile void* start, size_t bytes);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void* start, size_t bytes);
}

namespace simt {

inline void forbid(const void* start, size_t bytes) {
  if (__asan_poison_memory_region) __asan_poison_memory_region(start, bytes);
}

inline void permit(const void* start, size_t bytes) {
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(start, bytes);
}

struct Fiber {
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  void (*entry)() = nullptr;  // Null once it has started. It calls `arrive` first, and never returns.
  void* registers[5];

  // Tells AddressSanitizer that the switch is over, and learns the stack of the fiber that was left.
  static void arrive(Fiber& from) {
    if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(nullptr, &from.stack, &from.stack_bytes);
  }

  // swapcontext would save the signal mask each time, at a hundred times the cost.
  __attribute__((noipa)) void switch_to(Fiber& next) {
    if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(nullptr, next.stack, next.stack_bytes);
    if (!__builtin_setjmp(registers)) next.resume();
    if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
  }

 private:
  __attribute__((noipa)) void resume() {
    if (!entry) __builtin_longjmp(registers, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = const_cast<void*>(stack);
    context.uc_stack.ss_size = stack_bytes;
    makecontext(&context, entry, 0);
    entry = nullptr;
    setcontext(&context);
  }
};

}  // namespace simt
