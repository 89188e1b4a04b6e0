#include "system.h"

#ifdef _WIN32
#include <windows.h>

void* allocate_weights(size_t bytes) {
  return VirtualAlloc(NULL, bytes, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE);
}

void free_weights(void* weights) { VirtualFree(weights, 0, MEM_RELEASE); }

void yield_thread(void) { SwitchToThread(); }

#else
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

void* allocate_weights(size_t bytes) {
  void* weights = NULL;
  if (posix_memalign(&weights, bytes < HUGE_PAGE ? CACHE_LINE : HUGE_PAGE, bytes)) return NULL;
#ifdef MADV_HUGEPAGE
  if (bytes >= HUGE_PAGE) madvise(weights, bytes, MADV_HUGEPAGE);
#endif
  return memset(weights, 0, bytes);
}

void free_weights(void* weights) { free(weights); }

void yield_thread(void) { sched_yield(); }
#endif
