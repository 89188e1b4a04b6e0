// Seeded stacks of odd sizes, on every instruction set here, against the reference.
// It needs no ONNX Runtime, so it also runs under sanitizers and emulators. Every tensor has an
// allocation of its exact size. Prints the instruction sets that it has run.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "call.h"

enum { BLOCKS = 4, MOST_THREADS = 5, MOST_TENSORS = 256 };

static uint64_t state, seed;
static Tensor* tensors[MOST_TENSORS];
static size_t tensor_count;

static size_t below(size_t end) {
  state = state * 6364136223846793005U + 1442695040888963407U;
  return (size_t)(state >> 33) % end;
}

static void require(bool holds, const char* what) {
  if (holds) return;
  (void)fprintf(stderr, "seed %llu: %s\n", (unsigned long long)seed, what);
  exit(1);
}

static size_t cells(const Tensor* tensor) {
  size_t count = 1;
  for (size_t axis = 0; axis < tensor->rank; axis++) count *= tensor->sizes[axis];
  return count;
}

static void fill(Tensor* tensor, float centre, float reach) {
  size_t count = cells(tensor);
  void* data = malloc(count * (tensor->type == FLOAT32 ? sizeof(float) : 1));
  for (size_t at = 0; at < count; at++) {
    if (tensor->type == FLOAT32) {
      ((float*)data)[at] = centre + reach * ((float)below(2001) / 1000 - 1);
    } else {  // the largest that a pair may have
      ((int8_t*)data)[at] = (int8_t)(below(4) ? (int)below(129) - 64 : 64);
    }
  }
  tensor->data = data;
}

static void make(Tensor* tensor, Tensor like, float centre, float reach) {
  *tensor = like;
  fill(tensor, centre, reach);
  tensors[tensor_count++] = tensor;
}

static Tensor vector(size_t size) { return (Tensor){FLOAT32, 1, {size}, NULL}; }

static void make_linear(LinearSpec* spec, size_t inputs, size_t outputs, int64_t group) {
  float reach = 1.5F / sqrtf((float)inputs);
  make(&spec->weights, (Tensor){group ? INT8 : FLOAT32, 2, {outputs, inputs}, NULL}, 0, reach);
  make(&spec->bias, vector(outputs), 0, 0.3F);
  if (!group) return;
  make(&spec->scales, vector(outputs), reach / 64, reach / 256);
  make(&spec->multiplier, vector(inputs), 1, 0.3F);
  make(&spec->shift, vector(inputs), 0, 0.3F);
  spec->group = group;
}

static size_t some_width(void) { return 3 + below(below(5) ? 70 : 300); }
static int64_t some_group(bool quantizes) { return quantizes && below(6) ? 64 << below(3) : 0; }

// Returns the width after it.
static size_t make_block(BlockSpec* spec, size_t width, bool quantizes, bool may_attend) {
  spec->kind = (BlockKind)below(may_attend ? 4 : 3);
  spec->has_residual = below(2);
  size_t outputs = spec->has_residual ? width : some_width(), inner = some_width();
  if (spec->kind == NORM || below(2)) {
    make(&spec->norm.gain, vector(width), 1, 0.3F);
    make(&spec->norm.bias, vector(width), 0, 0.3F);
    spec->norm.epsilon = 1e-2F;
    spec->norm.centres = below(2);
  }
  int64_t group = some_group(quantizes);
  if (spec->kind == NORM) return width;
  if (spec->kind == LINEAR) {
    make_linear(&spec->first, width, outputs, group);
    return outputs;
  }
  size_t parts = 1;
  if (spec->kind == ATTENTION) {
    spec->heads = 1 + (int64_t)below(3);
    spec->has_row = !below(4);
    spec->row = -(int64_t)below(2);
    spec->zeroes_nan = below(2);
    inner = (size_t)spec->heads * (below(2) ? 1 + below(35) : 16 + 16 * below(2));
    parts = spec->has_row ? 2 : 3;
  }
  spec->activation = (Activation)below(4);
  spec->slope = below(2) ? 1 : 1.702F;
  make_linear(&spec->first, width, parts * inner, group);
  if (spec->has_row || (spec->kind == FEED_FORWARD && below(2))) {
    make_linear(&spec->side, width, inner, group);
  }
  make_linear(&spec->last, inner, outputs, some_group(quantizes));
  return outputs;
}

// Rows are full, padded on the right, have holes, or are hidden whole.
static void make_mask(Tensor* mask, size_t batch, size_t tokens) {
  make(mask, (Tensor){UINT8, 2, {batch, tokens}, NULL}, 0, 0);
  for (size_t row = 0; row < batch; row++) {
    size_t form = below(6), length = form == 0 ? tokens : form == 1 ? 0 : 1 + below(tokens);
    for (size_t at = 0; at < tokens; at++) {
      ((uint8_t*)mask->data)[row * tokens + at] = at < length && (form != 2 || below(3));
    }
  }
}

static void make_bias(Tensor* bias, const Tensor* mask, const BlockSpec* spec) {
  size_t batch = mask->sizes[0], tokens = mask->sizes[1];
  size_t heads = below(2) ? 1 : (size_t)spec->heads,
         queries = spec->has_row || below(2) ? 1 : tokens;
  make(bias, (Tensor){FLOAT32, 4, {batch, heads, queries, tokens}, NULL}, 0, 1);
  for (size_t at = 0; at < cells(bias); at++) {
    size_t key = at / (heads * queries * tokens) * tokens + at % tokens;
    if (!((const uint8_t*)mask->data)[key]) ((float*)bias->data)[at] = -3e38F;
  }
}

typedef struct {
  void (*job)(void*, size_t);
  void* data;
  size_t jobs;
  atomic_size_t next;
} Jobs;

static void* take_jobs(void* shared) {
  Jobs* jobs = shared;
  for (size_t at = jobs->next++; at < jobs->jobs; at = jobs->next++) jobs->job(jobs->data, at);
  return NULL;
}

static void in_parallel(void* context, void (*job)(void*, size_t), size_t count, void* data) {
  Jobs jobs = {job, data, count, 0};
  pthread_t threads[MOST_THREADS];
  for (size_t at = 0; at < *(size_t*)context; at++)
    pthread_create(&threads[at], NULL, take_jobs, &jobs);
  for (size_t at = 0; at < *(size_t*)context; at++) pthread_join(threads[at], NULL);
}

// Full of NaN, so that a result which depends on unwritten memory shows.
static void* allocate(void* context, size_t bytes) { return memset(malloc(bytes), 0xff, bytes); }
static void release(void* context, void* memory) { free(memory); }

// NULL if the call is refused.
static float* run(Stack* stack, Call call, size_t threads, size_t* count) {
  Tensor shape;
  if (check_call(stack, &call, &shape)) return NULL;
  *count = cells(&shape);
  call.output = allocate(NULL, *count * sizeof(float));
  if (stack->last_attention) {
    size_t tokens = call.input.sizes[0] * call.input.sizes[1];
    call.computed = malloc(tokens);
    call.keys = malloc(tokens * stack->last_attention->last.inputs * sizeof(float));
  }
  require(!run_call(stack, &call, &(Host){&threads, allocate, release, in_parallel}), "it fails");
  free(call.computed);
  free(call.keys);
  return call.output;
}

// Where `found` is not zero, as it is at skipped tokens, if `skips`.
static double error(const float* expected, const float* found, size_t count, bool skips) {
  double lost = 0, total = 1e-30;
  for (size_t at = 0; at < count; at++) {
    lost += skips && found[at] == 0 ? 0 : pow(expected[at] - found[at], 2);
    total += pow(expected[at], 2);
  }
  return sqrt(lost / total);
}

static void compare(const Isa* isa, const BlockSpec* specs, size_t blocks, Call call,
                    double tolerance) {
  Stack *reference = NULL, *stack = NULL;
  require(!build_stack(&reference_isa, specs, blocks, &reference), "the reference is not built");
  require(!build_stack(isa, specs, blocks, &stack), "it is not built");
  size_t count = 0;
  float *expected = run(reference, call, 0, &count), *alone = run(stack, call, 0, &count);
  require(expected && alone, "a good call is refused");
  require(error(expected, alone, count, false) < tolerance, "it differs from the reference");
  for (int again = 0; again < 2; again++) {  // the second call knows how many threads to expect
    float* shared = run(stack, call, 1 + below(MOST_THREADS), &count);
    require(memcmp(alone, shared, count * sizeof(float)) == 0, "threads change the answer");
    free(shared);
  }
  call.mask = (Tensor){0};
  float* unskipped = run(stack, call, 0, &count);
  require(error(unskipped, alone, count, true) == 0, "skipping the padding changes the answer");
  free(unskipped);
  free(expected);
  free(alone);
  free_stack(reference);
  free_stack(stack);
}

// It may be refused or not. The sanitizers tell whether it stays within its memory.
static bool is_refused_when_spoiled(const Isa* isa, BlockSpec* specs, size_t blocks,
                                    const Call* call) {
  Tensor* tensor = tensors[below(tensor_count)];
  BlockSpec* spec = &specs[below(blocks)];
  const int64_t numbers[] = {INT64_MIN, -2, 0, 1, 3, 64, 192, 1 << 20, INT64_MAX};
  int64_t* fields[] = {&spec->heads, &spec->row, &spec->first.group, &spec->side.group,
                       &spec->last.group};
  if (below(4)) {
    free((void*)tensor->data);
    size_t* size = &tensor->sizes[below(tensor->rank)];
    *size = below(4) ? *size + 1 - 2 * below(2) : 0;
    tensor->rank -= !below(4);
    if (!below(8)) tensor->type = tensor->type == FLOAT32 ? INT8 : FLOAT32;
    fill(tensor, 0, 1);
  } else {
    *fields[below(5)] = numbers[below(9)];
  }
  Stack* stack = NULL;
  if (build_stack(isa, specs, blocks, &stack)) return true;
  size_t count = 0;
  float* output = run(stack, *call, 2, &count);
  bool is_refused = !output;
  free(output);
  free_stack(stack);
  return is_refused;
}

static bool try_seed(const Isa* isa) {
  state = seed * 0x9e3779b97f4a7c15U;
  tensor_count = 0;
  BlockSpec specs[BLOCKS] = {0};
  Tensor biases[BLOCKS] = {0};
  Call call = {.biases = biases, .least_length = (int64_t)below(3)};
  bool quantizes = below(3), is_long = !below(16), is_wide = !is_long && !below(16),
       may_attend = true;
  size_t blocks = 1 + below(BLOCKS), width = some_width();
  size_t batch = 1 + below(is_wide ? 60 : 3), tokens = 1 + below(is_long ? 420 : 30);
  make(&call.input, (Tensor){FLOAT32, 3, {batch, tokens, width}, NULL}, 0, 2);
  for (size_t at = 0; at < blocks; at++) {
    width = make_block(&specs[at], width, quantizes, may_attend);
    may_attend = may_attend && !specs[at].has_row;
    if (specs[at].kind != ATTENTION) continue;
    if (!call.mask.type) make_mask(&call.mask, batch, tokens);
    if (below(8)) make_bias(&biases[at], &call.mask, &specs[at]);
  }
  // A last bit can round an activation the other way, but not before the first product.
  bool is_exact = !quantizes || (blocks == 1 && specs->kind == LINEAR && !specs->norm.gain.type);
  compare(isa, specs, blocks, call, is_exact ? 3e-4 : 2e-2);
  bool is_refused = is_refused_when_spoiled(isa, specs, blocks, &call);
  for (size_t at = 0; at < tensor_count; at++) free((void*)tensors[at]->data);
  return is_refused;
}

int main(int count, char** arguments) {
  const char* names[] = {"avx512-vnni", "avx-vnni", "avx2", "neon-dot"};
  uint64_t seeds = count > 1 ? strtoull(arguments[1], NULL, 10) : 100;
  for (size_t at = 0; at < 4; at++) {
    const Isa* isa = find_isa(names[at]);
#ifdef AVX_VNNI_BY_AVX512
    if (at == 1) isa = find_isa(names[0]) ? &avx_vnni_isa : NULL;
#endif
    size_t refusals = 0;
    for (seed = 0; isa && seed < seeds; seed++) refusals += try_seed(isa);
    require(!isa || refusals > seeds / 2, "few spoiled stacks are refused");
    if (isa) puts(isa->name);
  }
}
