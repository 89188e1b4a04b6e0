// How much of a sequence has to be computed.
#include <math.h>
#include <string.h>

#include "plan.h"

// A key whose bias lies this far below another's gets no weight. BERT's masks add -10,000.
static const float HIDING_GAP = 5000;

static size_t masked_length(const Tensor* mask, size_t sequence) {
  static const uint64_t zero = 0;
  size_t size = mask->type == INT64 ? 8 : mask->type == INT32 || mask->type == FLOAT32 ? 4 : 1;
  size_t length = mask->sizes[1];
  const uint8_t* row = (const uint8_t*)mask->data + sequence * length * size;
  while (length && memcmp(row + (length - 1) * size, &zero, size) == 0) length--;
  return length;
}

static size_t size_from_end(const Tensor* tensor, size_t axis) {
  return tensor->rank >= axis ? tensor->sizes[tensor->rank - axis] : 1;
}

static bool hides_the_rest(const Tensor* bias, size_t sequence, size_t length) {
  for (size_t head = 0; head < size_from_end(bias, 3); head++) {
    // The last query too: a causal mask alone hides later tokens, but does not make them padding.
    size_t queries = size_from_end(bias, 2);
    for (size_t query = 0; query < least(length + 1, queries); query++) {
      const float* row = bias_row(bias, sequence, head, query < length ? query : queries - 1);
      float top = -INFINITY;
      for (size_t key = 0; key < length; key++) top = row[key] > top ? row[key] : top;
      int is_hidden = 1;
      for (size_t key = length; key < size_from_end(bias, 1); key++) {
        is_hidden &= top - row[key] >= HIDING_GAP;
      }
      if (!is_hidden) return false;
    }
  }
  return true;
}

// The mask only says what the caller will not read. That no other token reads it either is checked
// here, in the biases themselves, so that nothing is assumed of how a graph makes them.
size_t computed_length(const Stack* stack, const Call* call, size_t sequence) {
  size_t tokens = call->input.sizes[1];
  if (!call->mask.type) return tokens;
  size_t length = most(masked_length(&call->mask, sequence), (size_t)call->least_length);
  const Block* last = stack->last_attention;
  if (last->has_row) length = most(length, kept_row(last, tokens) + 1);
  if (length == 0 || length >= tokens) return tokens;
  const Tensor* checked = NULL;
  for (size_t at = 0; at < stack->count; at++) {
    const Tensor* bias = &call->biases[at];
    if (stack->blocks[at].kind != ATTENTION) continue;
    if (!bias->type) return tokens;
    bool is_known = checked && checked->data == bias->data && checked->rank == bias->rank &&
                    memcmp(checked->sizes, bias->sizes, bias->rank * sizeof(size_t)) == 0;
    if (!is_known && !hides_the_rest(bias, sequence, length)) return tokens;
    checked = bias;
  }
  return length;
}
