// What differs between operating systems.
#pragma once

#include <stddef.h>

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
