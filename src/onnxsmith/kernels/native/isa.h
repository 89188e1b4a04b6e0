// The arithmetic that each instruction set implements. Nothing here checks a size: the callers do.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
  PANEL = 64,  // output columns in one piece of packed weights; rows of floats are padded to it
  QUAD = 4,    // bytes that one lane multiplies and sums
  MOST_LANES = 16,
};

typedef enum { GELU, GELU_TANH, RELU, SILU } Activation;

// A quantized value q stands for q * scale + offset.
typedef struct {
  float scale, offset;
} Scale;

// Some rows times one panel of INT8 weights. A panel holds, in this order:
//   int8_t weights[PANEL / tile_columns][depth / QUAD][tile_columns][QUAD]
//   float scales[PANEL], bias[PANEL], and each group's sums of the weights [groups][PANEL]
typedef struct {
  size_t rows, depth, group;  // depth and group are multiples of QUAD
  const uint8_t* left;
  size_t left_stride;
  const Scale* scales;  // [rows][groups]
  const int8_t* panel;
  const int8_t* next_panel;  // to prefetch
  size_t next_bytes;
  float* out;
  size_t out_stride;
  bool accumulates;
} Product;

typedef struct {
  size_t rows, depth, columns;  // columns is a multiple of MOST_LANES
  const float* left;
  size_t left_stride;
  const float* right;
  size_t right_stride;
  const float* bias;  // may be NULL
  float* out;
  size_t out_stride;
  bool accumulates;
} FloatProduct;

typedef struct {
  size_t width;  // 0: there is none
  bool centres;  // LayerNorm does, RMSNorm does not
  float epsilon;
  const float *gain, *bias;
} Norm;

// `values` are read up to `count` only. Outputs and parameters have room up to MOST_LANES'
// multiple.
typedef struct {
  const char* name;
  size_t tile_columns;
  void (*multiply)(const Product* product);
  void (*multiply_floats)(const FloatProduct* product);
  // Of values * multiplier + shift. A NaN or an infinity makes the scale NaN.
  Scale (*quantize)(const float* values, size_t count, const float* multiplier, const float* shift,
                    uint8_t* out);
  void (*normalize)(const Norm* norm, const float* values, float* out);
  // In place, and then times `factors` unless that is NULL. SILU is x * sigmoid(slope * x).
  void (*activate)(float* values, size_t count, Activation kind, float slope, const float* factors);
  // The softmax of scores + bias, in place, but not yet divided by the sum that it returns.
  float (*exponentiate)(float* scores, size_t count, const float* bias);
} Isa;

extern const Isa reference_isa, avx2_isa, avx_vnni_isa, avx512_vnni_isa, neon_dot_isa;

// The one of this name, or for NULL the fastest. NULL if this CPU cannot run it.
const Isa* find_isa(const char* name);

static inline size_t pieces(size_t count, size_t size) { return (count + size - 1) / size; }
static inline size_t round_up(size_t count, size_t size) { return pieces(count, size) * size; }
static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t most(size_t a, size_t b) { return a > b ? a : b; }

// Where part `index` of `parts` nearly equal ones begins.
static inline size_t part_start(size_t count, size_t parts, size_t index) {
  return (size_t)((uint64_t)count * index / parts);
}

// One level is left for rounding the zero point up, so that no value leaves 0 to 255.
static inline float scale_between(float low, float high) { return (high - low) / 254 + 1e-30F; }
