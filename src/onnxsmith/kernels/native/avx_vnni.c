#include "target.h"

#ifdef __x86_64__
#include <immintrin.h>

#define ISA avx_vnni_isa
#define ISA_NAME "avx-vnni"
enum { TILE_ROWS = 6 };

// AVX-512 has the same instruction in another encoding, which lets tests run this file on its CPUs.
#ifdef AVX_VNNI_BY_AVX512
BEGIN_TARGET("avx2,fma,avx512vl,avx512vnni")
#define DOT_PRODUCT _mm256_dpbusd_epi32
#else
BEGIN_TARGET("avx2,fma,avxvnni")
#define DOT_PRODUCT _mm256_dpbusd_avx_epi32
#endif
#include "avx_floats.h"

INLINE Ints add_products(Ints sums, Ints values, Ints weights) {
  return (Ints)DOT_PRODUCT((__m256i)sums, (__m256i)values, (__m256i)weights);
}

#include "vector_isa.h"
END_TARGET
#endif
