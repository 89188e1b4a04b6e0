// Scores, softmax and mixing, in float, for one head of one sequence at a time.
#include <math.h>
#include <string.h>

#include "plan.h"

enum { QUERIES_A_TASK = 10 * QUERY_BLOCK };

typedef struct {
  const Chunk* chunk;
  const Block* block;
  size_t parts;  // of the longest sequence's queries
} Attention;

typedef struct {
  size_t width, length;
  Rows keys;  // transposed
  Rows values, scores, mixed;
} Head;

// An odd number of cache lines, so that the rows do not crowd into a few sets of the cache.
static size_t odd_stride(size_t length) { return round_up(length, MOST_LANES) | MOST_LANES; }

size_t attention_scratch(size_t head_width, size_t length) {
  return (head_width + QUERY_BLOCK) * odd_stride(length) +
         (length + QUERY_BLOCK) * round_up(head_width, MOST_LANES);
}

typedef float Four __attribute__((vector_size(16), aligned(4)));

static void transpose_four(const float* from, size_t from_stride, float* to, size_t to_stride) {
  Four rows[4], halves[4];
  for (size_t at = 0; at < 4; at++) rows[at] = *(const Four*)(from + at * from_stride);
  for (size_t at = 0; at < 4; at += 2) {
    halves[at] = __builtin_shufflevector(rows[at], rows[at + 1], 0, 4, 1, 5);
    halves[at + 1] = __builtin_shufflevector(rows[at], rows[at + 1], 2, 6, 3, 7);
  }
  for (size_t at = 0; at < 2; at++, to += 2 * to_stride) {
    *(Four*)to = __builtin_shufflevector(halves[at], halves[at + 2], 0, 1, 4, 5);
    *(Four*)(to + to_stride) = __builtin_shufflevector(halves[at], halves[at + 2], 2, 3, 6, 7);
  }
}

static void transpose(Rows from, size_t rows, size_t columns, Rows to) {
  size_t whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (size_t row = 0; row < whole_rows; row += 4) {
    for (size_t column = 0; column < whole_columns; column += 4) {
      transpose_four(row_of(from, row) + column, from.stride, row_of(to, column) + row, to.stride);
    }
  }
  for (size_t row = whole_columns < columns ? 0 : whole_rows; row < rows; row++) {
    for (size_t column = row < whole_rows ? whole_columns : 0; column < columns; column++) {
      row_of(to, column)[row] = row_of(from, row)[column];
    }
  }
}

// Each row of `projected` has the head's key, and then its value.
static Head gather_head(float* scratch, Rows projected, size_t width, size_t length) {
  size_t across = odd_stride(length), padded = round_up(width, MOST_LANES);
  Head head = {.width = width, .length = length, .keys = {scratch, across}};
  head.scores = (Rows){row_of(head.keys, width), across};
  head.mixed = (Rows){row_of(head.scores, QUERY_BLOCK), padded};
  head.values = (Rows){projected.values + width, projected.stride};
  // What lies in the padding is multiplied too, and must not be slow to multiply.
  for (size_t k = 0; k < width; k++) {
    memset(row_of(head.keys, k) + round_up(length, MOST_LANES) - MOST_LANES, 0,
           MOST_LANES * sizeof(float));
  }
  transpose(projected, length, width, head.keys);
  if (width == padded && length <= QUERY_BLOCK) return head;  // the values are read only once
  Rows values = {row_of(head.mixed, QUERY_BLOCK), padded};
  for (size_t token = 0; token < length; token++) {
    memset(row_of(values, token) + padded - MOST_LANES, 0, MOST_LANES * sizeof(float));
    memcpy(row_of(values, token), row_of(head.values, token), width * sizeof(float));
  }
  head.values = values;
  return head;
}

static void multiply(const Isa* isa, size_t rows, size_t depth, size_t columns, Rows left,
                     Rows right, Rows out) {
  isa->multiply_floats(&(FloatProduct){
      .rows = rows,
      .depth = depth,
      .columns = round_up(columns, MOST_LANES),
      .left = left.values,
      .left_stride = left.stride,
      .right = right.values,
      .right_stride = right.stride,
      .out = out.values,
      .out_stride = out.stride,
  });
}

static void write_context(const float* mixed, size_t width, float sum, bool zeroes_nan,
                          float* out) {
  float inverse = 1 / sum;
  for (size_t k = 0; k < width; k++) {
    float value = mixed[k] * inverse;
    out[k] = zeroes_nan && isnan(value) ? 0 : value;
  }
}

static void write_keys(const Plan* plan, const Block* block, Rows projected, size_t sequence,
                       size_t number) {
  size_t width = block->head_width, stride = block->heads * width;
  float* out = plan->call->keys + sequence * plan->tokens * stride + number * width;
  for (size_t token = 0; token < plan->tokens; token++) {
    if (token < length_of(plan, sequence)) {
      memcpy(out + token * stride, row_of(projected, token), width * sizeof(float));
    } else {
      memset(out + token * stride, 0, width * sizeof(float));
    }
  }
}

// Each result takes its query's place, which this thread is likely to have in its cache.
static void attend(const void* context, const Task* task) {
  const Attention* attention = context;
  const Chunk* chunk = attention->chunk;
  const Block* block = attention->block;
  const Plan* plan = chunk->plan;
  const Isa* isa = plan->stack->isa;
  const Tensor* bias = &plan->call->biases[block - plan->stack->blocks];
  size_t part = task->index % attention->parts, whole = task->index / attention->parts;
  size_t number = whole % block->heads, sequence = chunk->first + whole / block->heads;
  size_t width = block->head_width, length = length_of(plan, sequence);
  size_t first = part * QUERIES_A_TASK;
  size_t end = least(first + QUERIES_A_TASK, block->has_row ? 1 : length);
  if (first >= end) return;

  size_t row = first_row(chunk, sequence);
  Rows projected = {row_of(plan->projected, row), plan->projected.stride}, queries = projected;
  if (block->has_row) {
    projected.values += 2 * number * width;
    queries.values = row_of(plan->queries, sequence - chunk->first) + number * width;
  } else {
    projected.values += (3 * number + 1) * width;
    queries.values += 3 * number * width;
  }
  Head head = gather_head(row_of(plan->scratch, task->member), projected, width, length);
  if (plan->call->keys && block == plan->stack->last_attention && part == 0) {
    write_keys(plan, block, projected, sequence, number);
  }
  for (; first < end; first += QUERY_BLOCK) {
    size_t count = least(QUERY_BLOCK, end - first);
    Rows some = {row_of(queries, first), queries.stride};
    multiply(isa, count, width, length, some, head.keys, head.scores);
    float sums[QUERY_BLOCK];
    for (size_t at = 0; at < count; at++) {
      const float* added = bias->type ? bias_row(bias, sequence, number, first + at) : NULL;
      sums[at] = isa->exponentiate(row_of(head.scores, at), length, added);
    }
    multiply(isa, count, length, width, head.scores, head.values, head.mixed);
    for (size_t at = 0; at < count; at++) {
      write_context(row_of(head.mixed, at), width, sums[at], block->zeroes_nan, row_of(some, at));
    }
  }
}

void run_attention(Member* member, const Chunk* chunk, const Block* block) {
  size_t longest = 1;
  for (size_t at = chunk->first; at < chunk->end && !block->has_row; at++) {
    longest = most(longest, length_of(chunk->plan, at));
  }
  Attention attention = {chunk, block, pieces(longest, QUERIES_A_TASK)};
  size_t tasks = (chunk->end - chunk->first) * block->heads * attention.parts;
  run_phase(member, tasks, attend, &attention);
}
