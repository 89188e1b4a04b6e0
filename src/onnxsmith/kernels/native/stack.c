// Check a model's description of its blocks, and pack their weights.
#include "stack.h"

#include <stdlib.h>
#include <string.h>

#include "system.h"

enum {
  MOST_GROUP = 1 << 15,  // its sum of products fits 32 bits
  MOST_PAIR = 128,       // times 255, it fits 16 bits
};

#define REQUIRE(condition, problem) \
  if (!(condition)) return problem
#define CHECK(call)                \
  do {                             \
    const char* problem_ = call;   \
    if (problem_) return problem_; \
  } while (0)

// Everything is read twice: without memory to check and measure it, and then to fill that in.
typedef struct {
  const Isa* isa;
  int8_t* memory;
  size_t used;
  Linear* latest;
} Packer;

static void* take(Packer* packer, size_t bytes) {
  packer->used += bytes;
  return packer->memory ? packer->memory + packer->used - bytes : NULL;
}

static bool is_width(size_t size) { return size >= 1 && size <= MOST_WIDTH; }

static bool is_vector(const Tensor* tensor, size_t size) {
  return tensor->type == FLOAT32 && tensor->rank == 1 && tensor->sizes[0] == size;
}

static const float* padded_copy(Packer* packer, const Tensor* vector) {
  float* copy = take(packer, round_up(vector->sizes[0], PANEL) * sizeof(float));
  if (copy) memcpy(copy, vector->data, vector->sizes[0] * sizeof(float));
  return copy;
}

static void pack_float_column(const LinearSpec* spec, size_t column, float* panel) {
  size_t inputs = spec->weights.sizes[1], at = column % PANEL;
  const float* weights = (const float*)spec->weights.data + column * inputs;
  for (size_t k = 0; k < inputs; k++) panel[k * PANEL + at] = weights[k];
  panel[inputs * PANEL + at] = ((const float*)spec->bias.data)[column];
}

static bool pack_column(const LinearSpec* spec, const Linear* linear, size_t tile, size_t column,
                        int8_t* panel) {
  size_t inputs = linear->inputs, at = column % PANEL, whole = inputs / QUAD * QUAD;
  const int8_t* weights = (const int8_t*)spec->weights.data + column * inputs;
  int8_t* packed = panel + at / tile * tile * linear->depth + at % tile * QUAD;
  for (size_t k = 0; k < whole; k += QUAD) memcpy(packed + k * tile, weights + k, QUAD);
  if (whole < inputs) memcpy(packed + whole * tile, weights + whole, inputs - whole);

  float* floats = (float*)(panel + linear->depth * PANEL) + at;
  floats[0] = ((const float*)spec->scales.data)[column];
  floats[PANEL] = ((const float*)spec->bias.data)[column];
  for (size_t group = 0; group < linear->groups; group++) {
    int32_t sum = 0;
    size_t end = least(inputs, (group + 1) * linear->group);
    for (size_t k = group * linear->group; k < end; k++) sum += weights[k];
    floats[(2 + group) * PANEL] = (float)sum;
  }
  int widest = 0;
  for (size_t pair = 0; pair < inputs / 2; pair++) {
    int sum = abs(weights[2 * pair] + weights[2 * pair + 1]);
    widest = sum > widest ? sum : widest;
  }
  return widest <= MOST_PAIR;
}

static const char* read_linear(Packer* packer, const LinearSpec* spec, size_t inputs,
                               Linear* linear) {
  const Tensor* weights = &spec->weights;
  REQUIRE((weights->type == INT8 || weights->type == FLOAT32) && weights->rank == 2,
          "a layer's weights are no int8 or float matrix");
  size_t outputs = weights->sizes[0];
  REQUIRE(is_width(inputs) && is_width(outputs), "a layer is empty or too wide");
  REQUIRE(weights->sizes[1] == inputs, "a layer's weights do not fit its input");
  REQUIRE(is_vector(&spec->bias, outputs), "a layer's bias does not fit its weights");
  *linear = (Linear){.inputs = inputs, .outputs = outputs, .panels = pieces(outputs, PANEL)};
  linear->is_float = weights->type == FLOAT32;
  if (linear->is_float) {
    linear->panel_bytes = (inputs + 1) * PANEL * sizeof(float);
  } else {
    REQUIRE(is_vector(&spec->scales, outputs), "a layer's scales do not fit its weights");
    REQUIRE(is_vector(&spec->multiplier, inputs) && is_vector(&spec->shift, inputs),
            "a layer's multiplier or shift does not fit its input");
    REQUIRE(spec->group > 0 && spec->group <= MOST_GROUP && spec->group % PANEL == 0,
            "a layer's group is no multiple of 64 up to 32768");
    linear->group = (size_t)spec->group;
    linear->depth = round_up(inputs, QUAD);
    linear->groups = pieces(inputs, linear->group);
    linear->panel_bytes = (linear->depth + (2 + linear->groups) * sizeof(float)) * PANEL;
    linear->multiplier = padded_copy(packer, &spec->multiplier);
    linear->shift = padded_copy(packer, &spec->shift);
  }
  int8_t* packed = take(packer, linear->panels * linear->panel_bytes);
  linear->packed = packed;
  for (size_t column = 0; packed && column < outputs; column++) {
    int8_t* panel = packed + column / PANEL * linear->panel_bytes;
    if (linear->is_float) {
      pack_float_column(spec, column, (float*)panel);
    } else {
      REQUIRE(pack_column(spec, linear, packer->isa->tile_columns, column, panel),
              "a pair of weights sums to more than 128");
    }
  }
  if (packer->latest) packer->latest->next = linear;
  packer->latest = linear;
  return NULL;
}

static const char* read_norm(Packer* packer, const NormSpec* spec, size_t width, Norm* norm) {
  REQUIRE(is_width(width) && is_vector(&spec->gain, width) && is_vector(&spec->bias, width),
          "a norm does not fit its input");
  *norm = (Norm){.width = width, .centres = spec->centres, .epsilon = spec->epsilon};
  norm->gain = padded_copy(packer, &spec->gain);
  norm->bias = padded_copy(packer, &spec->bias);
  return NULL;
}

static const char* read_feed_forward(Packer* packer, const BlockSpec* spec, Block* block) {
  const Linear *first = &block->first, *side = &block->side, *last = &block->last;
  if (spec->side.weights.type) {
    CHECK(read_linear(packer, &spec->side, first->inputs, &block->side));
    REQUIRE(side->outputs == first->outputs && side->group == first->group,
            "the halves of a gated layer differ in width, precision or group");
  }
  CHECK(read_linear(packer, &spec->last, first->outputs, &block->last));
  REQUIRE(last->is_float || HIDDEN_GROUP % last->group == 0,
          "the group of a feed-forward block's last layer does not divide 256");
  return NULL;
}

static const char* read_attention(Packer* packer, const BlockSpec* spec, Block* block) {
  REQUIRE(spec->heads >= 1 && spec->heads <= MOST_WIDTH, "the number of heads is out of range");
  size_t heads = (size_t)spec->heads, parts = heads * (spec->has_row ? 2 : 3);
  REQUIRE(block->first.outputs % parts == 0, "the projections do not divide into the heads");
  block->heads = heads;
  block->head_width = block->first.outputs / parts;
  block->has_row = spec->has_row;
  if (spec->has_row) {
    CHECK(read_linear(packer, &spec->side, block->first.inputs, &block->side));
    REQUIRE(block->side.outputs == heads * block->head_width, "the queries do not fit the keys");
  }
  return read_linear(packer, &spec->last, heads * block->head_width, &block->last);
}

// `width` is the stream's, before the block and then after it.
static const char* read_block(Packer* packer, const BlockSpec* spec, size_t* width, Block* block) {
  *block = (Block){
      .kind = spec->kind,
      .has_residual = spec->has_residual,
      .zeroes_nan = spec->zeroes_nan,
      .activation = spec->activation,
      .slope = spec->slope,
      .row = spec->row,
  };
  if (spec->kind == NORM || spec->norm.gain.type) {
    CHECK(read_norm(packer, &spec->norm, *width, &block->norm));
  }
  if (spec->kind == NORM) return NULL;
  CHECK(read_linear(packer, &spec->first, *width, &block->first));
  if (spec->kind == FEED_FORWARD) CHECK(read_feed_forward(packer, spec, block));
  if (spec->kind == ATTENTION) CHECK(read_attention(packer, spec, block));
  size_t outputs = spec->kind == LINEAR ? block->first.outputs : block->last.outputs;
  REQUIRE(!spec->has_residual || outputs == *width, "a block with a residual changes the width");
  *width = outputs;
  return NULL;
}

static const char* read_blocks(Packer* packer, const BlockSpec* specs, Stack* stack) {
  size_t width = specs->kind == NORM ? specs->norm.gain.sizes[0] : specs->first.weights.sizes[1];
  stack->input_width = width;
  stack->last_attention = NULL;
  stack->weight_count = 0;
  for (size_t at = 0; at < stack->count; at++) {
    Block* block = &stack->blocks[at];
    CHECK(read_block(packer, &specs[at], &width, block));
    if (block->kind == ATTENTION) {
      REQUIRE(!stack->last_attention || !stack->last_attention->has_row,
              "attention follows a block that keeps one row");
      stack->last_attention = block;
    }
    stack->weight_count += width +
                           block->first.inputs * (block->first.outputs + block->side.outputs) +
                           block->last.inputs * block->last.outputs;
  }
  stack->output_width = width;
  return NULL;
}

const char* build_stack(const Isa* isa, const BlockSpec* specs, size_t count, Stack** built) {
  REQUIRE(count >= 1 && count <= MOST_BLOCKS, "the number of blocks is out of range");
  Stack* stack = calloc(1, sizeof(Stack) + count * sizeof(Block));
  REQUIRE(stack, "out of memory");
  stack->isa = isa;
  stack->count = count;
  atomic_init(&stack->threads, 1);
  Packer measuring = {.isa = isa};
  const char* problem = read_blocks(&measuring, specs, stack);
  if (!problem) {
    stack->weights = allocate_weights(measuring.used);
    Packer filling = {.isa = isa, .memory = stack->weights};
    problem = stack->weights ? read_blocks(&filling, specs, stack) : "out of memory";
  }
  if (problem) free_stack(stack);
  *built = problem ? NULL : stack;
  return problem;
}

void free_stack(Stack* stack) {
  if (stack->weights) free_weights(stack->weights);
  free(stack);
}
