// What AVX2 and AVX-VNNI have in common: all but the INT8 product.
#pragma once

enum { LANES = 8, TILE_VECTORS = 2, FLOAT_TILE_ROWS = 6, BYTE_OFFSET = 0 };

#include "vector_types.h"

INLINE void store_bytes(uint8_t* out, Floats values) {
  __m256i whole = _mm256_cvtps_epi32(values);
  __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  _mm_storel_epi64((__m128i*)out, _mm_packus_epi16(words, words));
}

INLINE Floats load_first(const float* values, size_t count, Floats filling) {
  Ints is_wanted = (Ints){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count;
  return _mm256_blendv_ps(filling, _mm256_maskload_ps(values, (__m256i)is_wanted),
                          (Floats)is_wanted);
}

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }

#define ACROSS_LANES(name, operation)                                                          \
  INLINE float name(Floats values) {                                                           \
    __m128 four = operation(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1)); \
    __m128 two = operation(four, _mm_movehl_ps(four, four));                                   \
    return operation(two, _mm_movehdup_ps(two))[0];                                            \
  }
ACROSS_LANES(lowest_lane, _mm_min_ps)
ACROSS_LANES(highest_lane, _mm_max_ps)
ACROSS_LANES(lane_sum, _mm_add_ps)
