#include "target.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define ISA neon_dot_isa
#define ISA_NAME "neon-dot"
// Its dot product takes two signed bytes.
enum { LANES = 4, TILE_VECTORS = 4, TILE_ROWS = 6, FLOAT_TILE_ROWS = 6, BYTE_OFFSET = 128 };

BEGIN_TARGET("arch=armv8.2-a+dotprod")
#include "vector_types.h"

INLINE Ints add_products(Ints sums, Ints values, Ints weights) {
  return vdotq_s32(sums, vreinterpretq_s8_s32(values), vreinterpretq_s8_s32(weights));
}

INLINE void store_bytes(uint8_t* out, Floats values) {
  int16x4_t words = vsub_s16(vmovn_s32(vcvtnq_s32_f32(values)), vdup_n_s16(BYTE_OFFSET));
  int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
  memcpy(out, &bytes, LANES);
}

INLINE Floats load_first(const float* values, size_t count, Floats filling) {
  for (size_t at = 0; at < count; at++) filling[at] = values[at];
  return filling;
}

INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats lesser(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Floats greater(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE float lowest_lane(Floats values) { return vminvq_f32(values); }
INLINE float highest_lane(Floats values) { return vmaxvq_f32(values); }
INLINE float lane_sum(Floats values) { return vaddvq_f32(values); }

#include "vector_isa.h"
END_TARGET
#endif
