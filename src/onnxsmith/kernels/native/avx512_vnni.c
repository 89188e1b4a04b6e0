#include "target.h"

#ifdef __x86_64__
#include <immintrin.h>

#define ISA avx512_vnni_isa
#define ISA_NAME "avx512-vnni"
enum { LANES = 16, TILE_VECTORS = 4, TILE_ROWS = 6, FLOAT_TILE_ROWS = 6, BYTE_OFFSET = 0 };

BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,fma")
#include "vector_types.h"

INLINE Ints add_products(Ints sums, Ints values, Ints weights) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)values, (__m512i)weights);
}

INLINE void store_bytes(uint8_t* out, Floats values) {
  _mm_storeu_si128((__m128i*)out, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(values)));
}

INLINE Floats load_first(const float* values, size_t count, Floats filling) {
  return _mm512_mask_loadu_ps(filling, (__mmask16)((1U << count) - 1), values);
}

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE float lowest_lane(Floats values) { return _mm512_reduce_min_ps(values); }
INLINE float highest_lane(Floats values) { return _mm512_reduce_max_ps(values); }
INLINE float lane_sum(Floats values) { return _mm512_reduce_add_ps(values); }

#include "vector_isa.h"
END_TARGET
#endif
