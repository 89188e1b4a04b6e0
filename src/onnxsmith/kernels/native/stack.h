// A stack: blocks that follow one another on a stream of tokens, with their weights packed.
#pragma once

#include <stdatomic.h>

#include "isa.h"

enum { MOST_AXES = 8, MOST_BLOCKS = 1024, MOST_WIDTH = 1 << 20, HIDDEN_GROUP = 256 };

// ONNX's numbers. ABSENT is that of an undefined type.
typedef enum {
  ABSENT = 0,
  FLOAT32 = 1,
  UINT8 = 2,
  INT8 = 3,
  INT32 = 6,
  INT64 = 7,
  BOOL = 9
} ElementType;

typedef struct {
  ElementType type;
  size_t rank, sizes[MOST_AXES];
  const void* data;
} Tensor;

typedef enum { NORM, LINEAR, FEED_FORWARD, ATTENTION } BlockKind;

// The specs are a model's own words, which build_stack checks. docs/kernels.md defines them.
typedef struct {
  Tensor weights, scales, bias, multiplier, shift;
  int64_t group;
} LinearSpec;

typedef struct {
  Tensor gain, bias;
  float epsilon;
  bool centres;
} NormSpec;

typedef struct {
  BlockKind kind;
  NormSpec norm;
  LinearSpec first, side, last;
  bool has_residual, has_row, zeroes_nan;
  Activation activation;
  float slope;
  int64_t heads, row;
} BlockSpec;

typedef struct Linear {
  size_t inputs, outputs;  // 0: there is none
  bool is_float;
  size_t depth, group, groups, panels, panel_bytes;
  const int8_t* packed;  // a float panel is [inputs][PANEL], and then the bias
  const float *multiplier, *shift;
  const struct Linear* next;  // whose weights are needed after these
} Linear;

typedef struct {
  BlockKind kind;
  Norm norm;
  // `side` is a feed-forward block's linear half, or the query of an attention block with a `row`.
  Linear first, side, last;
  bool has_residual, has_row, zeroes_nan;
  Activation activation;
  float slope;
  size_t heads, head_width;
  int64_t row;
} Block;

typedef struct {
  const Isa* isa;
  size_t input_width, output_width, weight_count;
  const Block* last_attention;  // may be NULL
  void* weights;
  atomic_size_t threads;  // the most that have joined one call
  size_t count;
  Block blocks[];
} Stack;

// Returns NULL, or what is wrong. The specs and their tensors are not needed afterwards.
const char* build_stack(const Isa* isa, const BlockSpec* specs, size_t count, Stack** built);
void free_stack(Stack* stack);
