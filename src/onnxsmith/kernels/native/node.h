// Read a Blocks node: its attributes, and the tensors that they point to.
#pragma once

#include "onnxruntime_abi.h"
#include "stack.h"

// The inputs that come with each call, by position. 0, the stream's, stands for none.
typedef struct {
  const AnyFunction* api;
  Stack* stack;
  void* allocator;
  size_t outputs, mask;
  int64_t least_length;
  size_t biases[];  // one for each block
} Node;

// Returns NULL, or what is wrong.
const char* read_node(const AnyFunction* api, const void* info, const Isa* isa, Node** read);
void free_node(Node* node);

// Whether the call succeeded. Releases the status.
bool succeeded(const AnyFunction* api, Status status);
bool read_tensor(const AnyFunction* api, const void* value, Tensor* tensor);
