// Preloaded into a process, this hides AVX-512 and AVX-VNNI from every library in it.
// ONNX Runtime has no switch for that. Linux can make CPUID trap, on CPUs with `cpuid_fault`.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static long allow_cpuid(long allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer_cpuid(int number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  if (memcmp((void*)registers[REG_RIP], "\x0f\xa2", 2) != 0) abort();  // a real fault
  unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, part, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && part == 0) {  // all of AVX-512, and AMX
    b &= ~0xdc230000U;
    c &= ~0x00005842U;
    d &= ~0x03c0010cU;
  }
  if (leaf == 7 && part == 1) a = d = 0;  // AVX-VNNI, BF16, AVX10 and their kin
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

int sigaction(int number, const struct sigaction* action, struct sigaction* earlier) {
  __typeof__(sigaction)* real = dlsym(RTLD_NEXT, "sigaction");
  bool is_other = number == SIGSEGV && action && action->sa_sigaction != answer_cpuid;
  return real(number, is_other ? NULL : action, earlier);
}

// Python reads the CPU's flags from this file.
int open64(const char* path, int flags, unsigned mode) {
  __typeof__(open64)* real = dlsym(RTLD_NEXT, "open64");
  return real(strcmp(path, "/proc/cpuinfo") == 0 ? getenv("AVX2_CPUINFO") : path, flags, mode);
}

__attribute__((constructor)) static void start(void) {
  struct sigaction action = {.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO};
  if (sigaction(SIGSEGV, &action, NULL) || allow_cpuid(0)) abort();
}
