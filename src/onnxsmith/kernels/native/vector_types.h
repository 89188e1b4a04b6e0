// Vectors of LANES values, with what the compiler's own operators can do on any vector unit.
#pragma once

#define INLINE static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

INLINE Floats spread(float value) { return value - (Floats){0}; }

INLINE Floats load(const float* values) {
  Floats vector;
  memcpy(&vector, values, sizeof vector);
  return vector;
}

INLINE void store(float* values, Floats vector) { memcpy(values, &vector, sizeof vector); }

INLINE Ints load_ints(const int8_t* bytes) {
  Ints vector;
  memcpy(&vector, bytes, sizeof vector);
  return vector;
}

INLINE Ints spread_quad(const uint8_t* bytes) {
  int32_t quad;
  memcpy(&quad, bytes, sizeof quad);
  return quad + (Ints){0};
}
