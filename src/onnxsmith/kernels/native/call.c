// Check a call, lay out its buffers, and start its threads.
#include "call.h"

#include <string.h>

#include "plan.h"

enum {
  CHUNK_ROWS = 384,
  MOST_TOKENS = 1 << 24,
  ALIGNMENT = 128,
  LEAST_JOBS = 16,
  WORTH_THREADS = 1 << 18,  // multiplications; fewer take less time than waking a thread
};

static bool is_mask_type(ElementType type) {
  return type == FLOAT32 || type == UINT8 || type == INT8 || type == INT32 || type == INT64 ||
         type == BOOL;
}

static bool fits_scores(const Tensor* bias, const size_t scores[4]) {
  if (bias->type != FLOAT32 || bias->rank < 1 || bias->rank > 4) return false;
  for (size_t axis = 0; axis < bias->rank; axis++) {
    size_t size = bias->sizes[axis], wanted = scores[axis + 4 - bias->rank];
    if (size != wanted && (size != 1 || axis + 1 == bias->rank)) return false;
  }
  return true;
}

const char* check_call(const Stack* stack, const Call* call, Tensor* output) {
  const Tensor *input = &call->input, *mask = &call->mask;
  if (input->type != FLOAT32 || !input->rank ||
      input->sizes[input->rank - 1] != stack->input_width) {
    return "the input is not of floats, or not as wide as the first block";
  }
  *output = *input;
  output->sizes[input->rank - 1] = stack->output_width;
  const Block* last = stack->last_attention;
  if (!last) return mask->type ? "there is a mask, but no attention" : NULL;
  if (input->rank != 3) return "attention needs an input of [batch, tokens, width]";
  size_t batch = input->sizes[0], tokens = input->sizes[1];
  if (tokens > MOST_TOKENS) return "a sequence is too long";
  if (mask->type && (!is_mask_type(mask->type) || mask->rank != 2 || mask->sizes[0] != batch ||
                     mask->sizes[1] != tokens)) {
    return "the mask is not of [batch, tokens]";
  }
  if (call->least_length < 0) return "the least length is negative";
  for (size_t at = 0; at < stack->count; at++) {
    const Block* block = &stack->blocks[at];
    const size_t scores[] = {batch, block->heads, block->has_row ? 1 : tokens, tokens};
    if (block->kind == ATTENTION && call->biases[at].type &&
        !fits_scores(&call->biases[at], scores)) {
      return "a bias does not fit [batch, heads, queries, keys]";
    }
  }
  if (last->has_row) {
    if (last->row < -(int64_t)tokens || last->row >= (int64_t)tokens) {
      return "the row that is kept lies outside the sequence";
    }
    output->sizes[1] = 1;
  }
  return NULL;
}

// The buffers are laid out twice: without memory to measure them, and then in it.
typedef struct {
  uint8_t* memory;
  size_t used;
} Layout;

static void* take(Layout* layout, size_t bytes) {
  size_t start = layout->used;
  layout->used += round_up(bytes, ALIGNMENT);
  return layout->memory ? layout->memory + start : NULL;
}

// One more cache line than is needed, so that the rows do not crowd into a few sets of the cache.
static Rows take_rows(Layout* layout, size_t rows, size_t width) {
  size_t stride = width ? round_up(width, PANEL) + MOST_LANES : 0;
  return (Rows){take(layout, rows * stride * sizeof(float)), stride};
}

static Operand take_operand(Layout* layout, size_t rows, size_t bytes) {
  Operand operand = {.stride = bytes + PANEL};
  operand.bytes = take(layout, rows * operand.stride);
  operand.scales = take(layout, rows * (bytes / PANEL) * sizeof(Scale));
  return operand;
}

static size_t operand_bytes(const Linear* layer) {
  return round_up(layer->inputs, PANEL) * (layer->is_float ? sizeof(float) : 1);
}

// With at most MOST_TOKENS rows of MOST_WIDTH, none of these sizes comes near 64 bits.
static void lay_out(Plan* plan, size_t longest, size_t shares, Layout* layout) {
  const Stack* stack = plan->stack;
  size_t rows = plan->chunk_rows, stream = stack->output_width;
  size_t projected = 0, queries = 0, input = 0, hidden = 0, scratch = 0;
  for (const Block* block = stack->blocks; block < stack->blocks + stack->count; block++) {
    stream = most(stream, most(block->norm.width, block->first.inputs));
    input = most(input, most(operand_bytes(&block->first), operand_bytes(&block->side)));
    hidden = most(hidden, operand_bytes(&block->last));
    if (block->kind == FEED_FORWARD) {
      scratch = most(scratch, 2 * least(rows, ROW_BLOCK) * HIDDEN_STRIDE);
    }
    if (block->kind == ATTENTION) {
      projected = most(projected, block->first.outputs);
      queries = most(queries, block->side.outputs);
      scratch = most(scratch, block->last.inputs);
      scratch = most(scratch, attention_scratch(block->head_width, longest));
    }
  }
  form_team(&plan->team, shares, take(layout, shares * sizeof(Counter)));
  plan->stream = take_rows(layout, rows, stream);
  plan->projected = take_rows(layout, rows, projected);
  plan->queries = take_rows(layout, least(rows, plan->sequences), queries);
  plan->input = take_operand(layout, rows, input);
  plan->hidden = take_operand(layout, rows, hidden);
  plan->scratch = take_rows(layout, plan->most_members, most(scratch, stream));
}

// Of about equal size, since a small last one would stream all the weights for little work.
static Chunk chunk_from(const Plan* plan, size_t first, size_t most_rows) {
  const size_t* starts = plan->starts;
  size_t left = starts[plan->sequences] - starts[first], end = first + 1;
  size_t wanted = pieces(left, pieces(left, most_rows));
  while (starts[end] - starts[first] < wanted) end++;
  return (Chunk){plan, first, end, starts[end] - starts[first], false};
}

static size_t rows_a_chunk(size_t shares) { return CHUNK_ROWS * pieces(shares, 4); }

static void take_part(void* data, size_t job) {
  Plan* plan = data;
  if (atomic_load(&plan->is_done)) return;
  Member member = join_team(&plan->team);
  for (size_t first = 0; first < plan->sequences;) {
    Chunk chunk = chunk_from(plan, first, rows_a_chunk(plan->team.shares));
    run_chunk(&member, chunk);
    first = chunk.end;
  }
  atomic_store(&plan->is_done, true);
}

// Returns the longest length.
static size_t find_starts(Plan* plan) {
  size_t longest = 0;
  plan->starts[0] = 0;
  for (size_t at = 0; at < plan->sequences; at++) {
    size_t length = plan->stack->last_attention ? computed_length(plan->stack, plan->call, at) : 1;
    plan->starts[at + 1] = plan->starts[at] + length;
    longest = most(longest, length);
    for (size_t token = 0; plan->call->computed && token < plan->tokens; token++) {
      plan->call->computed[at * plan->tokens + token] = token < length;
    }
  }
  return longest;
}

static bool run_plan(Stack* stack, Plan* plan, const Host* host) {
  size_t longest = find_starts(plan), rows = plan->starts[plan->sequences];
  // The host does not say how many threads it has, so there are more jobs than have ever joined.
  size_t known = atomic_load(&stack->threads);
  bool is_small = rows < WORTH_THREADS && rows * stack->weight_count < WORTH_THREADS;
  size_t shares = is_small ? 1 : known;
  plan->most_members = is_small ? 1 : least(most(LEAST_JOBS, 2 * known), MOST_MEMBERS);
  plan->chunk_rows = least(rows, rows_a_chunk(shares) + longest);
  Layout layout = {NULL, 0};
  lay_out(plan, longest, shares, &layout);
  uint8_t* memory = host->allocate(host->context, layout.used + ALIGNMENT);
  if (!memory) return false;
  layout = (Layout){memory + (ALIGNMENT - (uintptr_t)memory % ALIGNMENT), 0};
  lay_out(plan, longest, shares, &layout);
  if (!is_small) host->in_parallel(host->context, take_part, plan->most_members, plan);
  take_part(plan, 0);  // all of it, if the host has run no job
  size_t joined = (size_t)atomic_load(&plan->team.joined.value);
  if (joined > known) atomic_store(&stack->threads, joined);
  host->release(host->context, memory);
  return true;
}

const char* run_call(Stack* stack, const Call* call, const Host* host) {
  const Tensor* input = &call->input;
  Plan plan = {.stack = stack, .call = call, .sequences = 1, .tokens = 1};
  if (stack->last_attention) {
    plan.sequences = input->sizes[0];
    plan.tokens = input->sizes[1];
  } else {
    for (size_t axis = 0; axis + 1 < input->rank; axis++) plan.sequences *= input->sizes[axis];
  }
  if (!plan.sequences || !plan.tokens) return NULL;
  plan.starts = host->allocate(host->context, (plan.sequences + 1) * sizeof(size_t));
  if (!plan.starts) return "out of memory";
  bool has_run = run_plan(stack, &plan, host);
  host->release(host->context, plan.starts);
  return has_run ? NULL : "out of memory";
}
