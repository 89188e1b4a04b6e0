// What differs between operating systems.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 64 };

// Zeroed and aligned, and on huge pages where it can be: weights are streamed on every call.
// NULL if there is no memory.
void* allocate_weights(size_t bytes);
void free_weights(void* weights);
void yield_thread(void);

static inline void pause_briefly(void) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

// Start to fetch memory that is about to be written. Another core has often had it last.
static inline void claim(const void* memory, size_t bytes) {
  for (size_t at = 0; at < bytes; at += CACHE_LINE) {
#ifdef __x86_64__
    __asm__ volatile("prefetchw (%0)" : : "r"((uintptr_t)memory + at));
#else
    __builtin_prefetch((const char*)memory + at, 1);
#endif
  }
}
