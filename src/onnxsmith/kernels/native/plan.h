// What the threads of a call share: where each sequence's rows lie, and the buffers.
//
// Tokens are packed, without the padding that is skipped. Whole sequences go through the stack in
// chunks, so that the buffers stay small however large the batch is.
#pragma once

#include "call.h"
#include "system.h"
#include "team.h"

enum {
  ROW_BLOCK = 96,    // rows that one task multiplies
  QUERY_BLOCK = 24,  // queries whose scores are held at once
  HIDDEN_STRIDE = HIDDEN_GROUP + MOST_LANES,
};

typedef struct {
  float* values;
  size_t stride;
} Rows;

// A layer's input, quantized or in float as the layer wants it.
typedef struct {
  uint8_t* bytes;
  size_t stride;
  Scale* scales;
} Operand;

typedef struct {
  const Stack* stack;
  const Call* call;
  size_t sequences, tokens;  // without attention, each row is a sequence of one token
  size_t* starts;            // each sequence's first packed row, and then the number of rows
  size_t chunk_rows;
  Rows stream, projected;
  Rows queries;  // of a block that keeps one row
  Operand input, hidden;
  Rows scratch;  // one row for each member
  size_t most_members;
  atomic_bool is_done;
  Team team;
} Plan;

typedef struct {
  const Plan* plan;
  size_t first, end;  // sequences
  size_t rows;
  bool is_narrowed;  // to one row for each sequence
} Chunk;

static inline float* row_of(Rows rows, size_t row) { return rows.values + row * rows.stride; }

static inline size_t length_of(const Plan* plan, size_t sequence) {
  return plan->starts[sequence + 1] - plan->starts[sequence];
}

static inline size_t first_row(const Chunk* chunk, size_t sequence) {
  return chunk->plan->starts[sequence] - chunk->plan->starts[chunk->first];
}

static inline size_t kept_row(const Block* block, size_t tokens) {
  return (size_t)(block->row < 0 ? block->row + (int64_t)tokens : block->row);
}

// The bias of one query's scores, which is broadcast over the axes that it lacks or has of size 1.
static inline const float* bias_row(const Tensor* bias, size_t sequence, size_t head,
                                    size_t query) {
  const size_t indices[] = {sequence, head, query};
  size_t row = 0;
  for (size_t axis = 0; axis + 1 < bias->rank; axis++) {
    size_t size = bias->sizes[axis];
    row = row * size + (size > 1 ? indices[axis + 4 - bias->rank] : 0);
  }
  return (const float*)bias->data + row * bias->sizes[bias->rank - 1];
}

size_t computed_length(const Stack* stack, const Call* call, size_t sequence);
size_t attention_scratch(size_t head_width, size_t length);
void run_attention(Member* member, const Chunk* chunk, const Block* block);
void run_chunk(Member* member, Chunk chunk);
