// Choose the instruction set at run time.
#include "isa.h"

#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static size_t list_supported(const Isa** found) {
  enum { SAVES_YMM = 0x6, SAVES_ZMM = 0xe6, AVX_VNNI = 1 << 4 };
  unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the system preserves
  if (!has_all(saved, SAVES_YMM) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
  if (!has_all(b, bit_AVX2)) return 0;
  size_t count = 0;
  bool has_avx512 = has_all(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  if (has_avx512 && has_all(c, bit_AVX512VNNI) && has_all(saved, SAVES_ZMM)) {
    found[count++] = &avx512_vnni_isa;
  }
  if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has_all(a, AVX_VNNI)) {
    found[count++] = &avx_vnni_isa;
  }
  found[count++] = &avx2_isa;
  return count;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static size_t list_supported(const Isa** found) {
  enum { DOT_PRODUCT = 1 << 20 };
  found[0] = &neon_dot_isa;
  return (getauxval(AT_HWCAP) & DOT_PRODUCT) != 0;
}

#elif defined(__aarch64__) && defined(__APPLE__)
static size_t list_supported(const Isa** found) {
  found[0] = &neon_dot_isa;  // every Mac with an Arm core has it
  return 1;
}

#else
static size_t list_supported(const Isa** found) { return 0; }
#endif

const Isa* find_isa(const char* name) {
  if (name && strcmp(name, reference_isa.name) == 0) return &reference_isa;
  const Isa* supported[3];
  size_t count = list_supported(supported);
  for (size_t at = 0; at < count; at++) {
    if (!name || strcmp(name, supported[at]->name) == 0) return supported[at];
  }
  return NULL;
}
