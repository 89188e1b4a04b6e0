#include "target.h"

#ifdef __x86_64__
#include <immintrin.h>

#define ISA avx2_isa
#define ISA_NAME "avx2"
enum { TILE_ROWS = 4 };

BEGIN_TARGET("avx2,fma")
#include "avx_floats.h"

// Pairs are summed in 16 bits. That cannot saturate, since no pair of weights sums to over 128.
INLINE Ints add_products(Ints sums, Ints values, Ints weights) {
  __m256i pairs = _mm256_maddubs_epi16((__m256i)values, (__m256i)weights);
  return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

#include "vector_isa.h"
END_TARGET
#endif
