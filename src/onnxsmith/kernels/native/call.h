// One call of a stack: check it, make room for its outputs, and run it.
#pragma once

#include "stack.h"

typedef struct {
  Tensor input;
  Tensor mask;           // [batch, tokens], if its trailing zeros may be skipped
  int64_t least_length;  // the first so many tokens are computed whatever the mask says
  const Tensor* biases;  // of the attention scores, one for each block; ABSENT for none
  float* output;
  uint8_t* computed;  // [batch, tokens], or NULL
  float* keys;        // of the last attention block, [batch, tokens, heads * head_width], or NULL
} Call;

// The caller's memory and threads. `in_parallel` may run the jobs on any threads, or all on one.
typedef struct {
  void* context;
  void* (*allocate)(void* context, size_t bytes);
  void (*release)(void* context, void* memory);
  void (*in_parallel)(void* context, void (*job)(void* data, size_t), size_t jobs, void* data);
} Host;

// Returns NULL and the output's shape, or what is wrong with the call's inputs.
const char* check_call(const Stack* stack, const Call* call, Tensor* output);
// For a call that has passed the check. Returns NULL, or what went wrong.
const char* run_call(Stack* stack, const Call* call, const Host* host);
