// Take a chunk through the blocks: phases on rows, and phases on panels of weights, in turn.
#include <string.h>

#include "plan.h"

enum { ROWS_A_TASK = 16 };

// All that happens to a row between two products, in this order. Each part may be left out.
typedef struct {
  const Chunk* chunk;
  size_t tasks;
  bool reads_input;
  Rows rows;
  const Block* attention;  // whose results are gathered from where its queries were
  const Norm* own_norm;    // which changes the row
  const Norm* layer_norm;  // which only the layer sees
  const Linear* layer;     // to make an operand for
  Operand operand;
  bool writes_output;
} RowPhase;

typedef struct {
  const Plan* plan;
  const Block* block;  // a feed-forward block, if this is its first layer
  const Linear* layer;
  Operand operand;
  size_t rows;
  Rows out;
  bool accumulates;
} ProductPhase;

// `values` are the layer's inputs from `column` on, where a group begins.
static void write_operand(const Isa* isa, const Linear* layer, Operand operand, size_t row,
                          size_t column, const float* values, size_t count) {
  uint8_t* bytes = operand.bytes + row * operand.stride;
  if (layer->is_float) {
    memcpy(bytes + column * sizeof(float), values, count * sizeof(float));
    return;
  }
  Scale* scale = operand.scales + row * layer->groups + (column ? column / layer->group : 0);
  for (size_t at = column, end = column + count; at < end; at += layer->group) {
    *scale++ = isa->quantize(values + (at - column), least(layer->group, end - at),
                             layer->multiplier + at, layer->shift + at, bytes + at);
  }
}

static size_t sequence_at(const Chunk* chunk, size_t row) {
  size_t low = chunk->first, high = chunk->end;
  while (high - low > 1) {
    size_t middle = low + (high - low) / 2;
    *(first_row(chunk, middle) <= row ? &low : &high) = middle;
  }
  return low;
}

static void read_input(const Chunk* chunk, size_t row, float* values) {
  const Plan* plan = chunk->plan;
  size_t sequence = sequence_at(chunk, row), width = plan->stack->input_width;
  size_t token = sequence * plan->tokens + row - first_row(chunk, sequence);
  memcpy(values, (const float*)plan->call->input.data + token * width, width * sizeof(float));
}

static void write_output(const Chunk* chunk, size_t row, const float* values) {
  const Plan* plan = chunk->plan;
  size_t width = plan->stack->output_width, token = chunk->first + row, skipped = 0;
  if (!chunk->is_narrowed) {
    size_t sequence = sequence_at(chunk, row), place = row - first_row(chunk, sequence);
    token = sequence * plan->tokens + place;
    if (place + 1 == length_of(plan, sequence)) skipped = plan->tokens - place - 1;
  }
  float* out = plan->call->output + token * width;
  memcpy(out, values, width * sizeof(float));
  memset(out + width, 0, skipped * width * sizeof(float));
}

static float* gather_heads(const Block* block, const float* projected, float* out) {
  size_t width = block->head_width;
  for (size_t head = 0; head < block->heads; head++) {
    memcpy(out + head * width, projected + 3 * head * width, width * sizeof(float));
  }
  return out;
}

static void claim_row(const RowPhase* phase, size_t row) {
  size_t width = phase->layer ? phase->layer->inputs : 0;
  claim(phase->operand.bytes + row * phase->operand.stride, width);
  if (phase->attention) return;
  claim(row_of(phase->rows, row),
        (phase->own_norm ? phase->own_norm->width : width) * sizeof(float));
}

static void work_on_rows(const void* context, const Task* task) {
  const RowPhase* phase = context;
  const Chunk* chunk = phase->chunk;
  const Isa* isa = chunk->plan->stack->isa;
  float* scratch = row_of(chunk->plan->scratch, task->member);
  size_t end = part_start(chunk->rows, phase->tasks, task->index + 1);
  size_t first = part_start(chunk->rows, phase->tasks, task->index);
  claim_row(phase, first);
  for (size_t row = first; row < end; row++) {
    float* values = row_of(phase->rows, row);
    if (row + 1 < end) claim_row(phase, row + 1);
    if (phase->reads_input) read_input(chunk, row, values);
    if (phase->attention) values = gather_heads(phase->attention, values, scratch);
    if (phase->own_norm) isa->normalize(phase->own_norm, values, values);
    if (phase->layer_norm) isa->normalize(phase->layer_norm, values, scratch);
    if (phase->layer) {
      write_operand(isa, phase->layer, phase->operand, row, 0, phase->layer_norm ? scratch : values,
                    phase->layer->inputs);
    }
    if (phase->writes_output) write_output(chunk, row, values);
  }
}

static void run_rows(Member* member, RowPhase phase) {
  size_t rows = phase.chunk->rows, shares = member->team->shares;
  phase.tasks = least(rows, round_up(pieces(rows, ROWS_A_TASK), shares));
  run_phase(member, phase.tasks, work_on_rows, &phase);
}

// Tasks go panel by panel through one block of rows, and then through the next. So few rows are
// shared out by their weights, and many by their rows.
typedef struct {
  size_t row, rows, panel, panels;
} Piece;

static Piece piece_of(const ProductPhase* phase, size_t panels_a_task, size_t index) {
  size_t across = pieces(phase->layer->panels, panels_a_task),
         down = pieces(phase->rows, ROW_BLOCK);
  size_t row = part_start(phase->rows, down, index / across),
         panel = index % across * panels_a_task;
  return (Piece){row, part_start(phase->rows, down, index / across + 1) - row, panel,
                 least(panels_a_task, phase->layer->panels - panel)};
}

// The panel with which this share of the work will begin in `layer`.
static size_t first_panel(const ProductPhase* phase, const Linear* layer, size_t share) {
  size_t tasks = pieces(phase->rows, ROW_BLOCK) * layer->panels;
  return part_start(tasks, phase->plan->team.shares, share) % layer->panels;
}

static void multiply_piece(const ProductPhase* phase, const Linear* layer, Piece piece, Rows out,
                           const Task* task) {
  const Isa* isa = phase->plan->stack->isa;
  const uint8_t* left = phase->operand.bytes + piece.row * phase->operand.stride;
  for (size_t at = 0; at < piece.panels; at++) {
    const int8_t* panel = layer->packed + (piece.panel + at) * layer->panel_bytes;
    if (layer->is_float) {
      isa->multiply_floats(&(FloatProduct){
          .rows = piece.rows,
          .depth = layer->inputs,
          .columns = PANEL,
          .left = (const float*)left,
          .left_stride = phase->operand.stride / sizeof(float),
          .right = (const float*)panel,
          .right_stride = PANEL,
          .bias = (const float*)panel + layer->inputs * PANEL,
          .out = out.values + at * PANEL,
          .out_stride = out.stride,
          .accumulates = phase->accumulates,
      });
      continue;
    }
    bool moves_on = task->ends_share && at + 1 == piece.panels && layer->next;
    const Linear* next = moves_on ? layer->next : layer;
    size_t next_panel = moves_on ? first_panel(phase, next, task->share) : piece.panel + at + 1;
    isa->multiply(&(Product){
        .rows = piece.rows,
        .depth = layer->depth,
        .group = layer->group,
        .left = left,
        .left_stride = phase->operand.stride,
        .scales = phase->operand.scales + piece.row * layer->groups,
        .panel = panel,
        .next_panel = next->packed + next_panel % next->panels * next->panel_bytes,
        .next_bytes = least(next->panel_bytes, layer->panel_bytes),
        .out = out.values + at * PANEL,
        .out_stride = out.stride,
        .accumulates = phase->accumulates,
    });
  }
}

static void work_on_panel(const void* context, const Task* task) {
  const ProductPhase* phase = context;
  Piece piece = piece_of(phase, 1, task->index);
  Rows out = {row_of(phase->out, piece.row) + piece.panel * PANEL, phase->out.stride};
  multiply_piece(phase, phase->layer, piece, out, task);
}

static void run_product(Member* member, ProductPhase phase) {
  run_phase(member, pieces(phase.rows, ROW_BLOCK) * phase.layer->panels, work_on_panel, &phase);
}

// Hidden values are quantized in groups, by the thread that made them: they never leave its cache
// as floats, and an outlier coarsens only its own group.
static void work_on_hidden_group(const void* context, const Task* task) {
  const ProductPhase* phase = context;
  const Block* block = phase->block;
  const Plan* plan = phase->plan;
  const Isa* isa = plan->stack->isa;
  Piece piece = piece_of(phase, HIDDEN_GROUP / PANEL, task->index);
  size_t column = piece.panel * PANEL, count = least(HIDDEN_GROUP, block->first.outputs - column);
  Rows hidden = {row_of(plan->scratch, task->member), HIDDEN_STRIDE};
  Rows factors = {row_of(hidden, piece.rows), HIDDEN_STRIDE};
  bool is_gated = block->side.outputs;
  for (size_t row = piece.row; row < piece.row + piece.rows; row++) {
    claim(plan->hidden.bytes + row * plan->hidden.stride + column, count);
  }
  multiply_piece(phase, &block->first, piece, hidden, task);
  if (is_gated) multiply_piece(phase, &block->side, piece, factors, task);
  for (size_t row = 0; row < piece.rows; row++) {
    isa->activate(row_of(hidden, row), count, block->activation, block->slope,
                  is_gated ? row_of(factors, row) : NULL);
    write_operand(isa, &block->last, plan->hidden, piece.row + row, column, row_of(hidden, row),
                  count);
  }
}

// Rows only move up, so one thread does it in place.
static void keep_one_row_each(const void* context, const Task* task) {
  const Chunk* chunk = context;
  const Plan* plan = chunk->plan;
  const Block* block = plan->stack->last_attention;
  for (size_t sequence = chunk->first; sequence < chunk->end; sequence++) {
    memmove(row_of(plan->stream, sequence - chunk->first),
            row_of(plan->stream, first_row(chunk, sequence) + kept_row(block, plan->tokens)),
            block->first.inputs * sizeof(float));
  }
}

static RowPhase operand_for(const Chunk* chunk, const Block* block, const Linear* layer) {
  return (RowPhase){
      .chunk = chunk,
      .rows = chunk->plan->stream,
      .layer_norm = block->norm.width ? &block->norm : NULL,
      .layer = layer,
      .operand = chunk->plan->input,
  };
}

// From the operand of the block's first layer to that of its last.
static void run_self_attention(Member* member, Chunk* chunk, const Block* block) {
  const Plan* plan = chunk->plan;
  ProductPhase product = {plan, NULL, &block->first, plan->input, chunk->rows, plan->projected, 0};
  run_product(member, product);
  if (block->has_row) {
    run_phase(member, 1, keep_one_row_each, chunk);
    chunk->is_narrowed = true;
    chunk->rows = chunk->end - chunk->first;
    run_rows(member, operand_for(chunk, block, &block->side));
    run_product(member, (ProductPhase){plan, NULL, &block->side, plan->input, chunk->rows,
                                       plan->queries, 0});
  }
  run_attention(member, chunk, block);
  run_rows(member, (RowPhase){.chunk = chunk,
                              .rows = block->has_row ? plan->queries : plan->projected,
                              .attention = block->has_row ? NULL : block,
                              .layer = &block->last,
                              .operand = plan->hidden});
}

static void run_block(Member* member, Chunk* chunk, const Block* block) {
  const Plan* plan = chunk->plan;
  ProductPhase product = {.plan = plan, .layer = &block->first, .operand = plan->input};
  product.rows = chunk->rows;
  if (block->kind == ATTENTION) run_self_attention(member, chunk, block);
  if (block->kind == FEED_FORWARD) {
    product.block = block;
    size_t groups = pieces(block->first.outputs, HIDDEN_GROUP);
    run_phase(member, pieces(chunk->rows, ROW_BLOCK) * groups, work_on_hidden_group, &product);
  }
  if (block->kind != LINEAR) {
    product.layer = &block->last;
    product.operand = plan->hidden;
  }
  product.rows = chunk->rows;
  product.out = plan->stream;
  product.accumulates = block->has_residual;
  run_product(member, product);
}

void run_chunk(Member* member, Chunk chunk) {
  const Stack* stack = chunk.plan->stack;
  const RowPhase nothing = {.chunk = &chunk, .rows = chunk.plan->stream};
  RowPhase due = nothing;  // done together with the next work on rows
  due.reads_input = true;
  for (const Block* block = stack->blocks; block < stack->blocks + stack->count; block++) {
    if (block->kind != NORM) {
      RowPhase phase = operand_for(&chunk, block, &block->first);
      phase.reads_input = due.reads_input;
      phase.own_norm = due.own_norm;
      run_rows(member, phase);
      run_block(member, &chunk, block);
      due = nothing;
      continue;
    }
    if (due.own_norm) {
      run_rows(member, due);
      due = nothing;
    }
    due.own_norm = &block->norm;
  }
  due.writes_output = true;
  run_rows(member, due);
}
