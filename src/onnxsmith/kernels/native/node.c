#include "node.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_SIZE = 64, DEFAULT_MEMORY = 0 };

// After the first problem it goes on with harmless values, so that callers need check only once.
typedef struct {
  const AnyFunction* api;
  const void* info;
  size_t inputs;
  const char* problem;
  char block[NAME_SIZE / 2], name[NAME_SIZE];
} Reader;

bool succeeded(const AnyFunction* api, Status status) {
  if (status) RUNTIME(api, ReleaseStatus)(status);
  return !status;
}

bool read_tensor(const AnyFunction* api, const void* value, Tensor* tensor) {
  void *shape = NULL, *data = NULL;
  if (!value || !succeeded(api, RUNTIME(api, GetTensorTypeAndShape)(value, &shape))) return false;
  int type = 0;
  size_t rank = 0;
  int64_t sizes[MOST_AXES];
  bool is_read = succeeded(api, RUNTIME(api, GetTensorElementType)(shape, &type)) &&
                 succeeded(api, RUNTIME(api, GetDimensionsCount)(shape, &rank)) &&
                 rank <= MOST_AXES &&
                 succeeded(api, RUNTIME(api, GetDimensions)(shape, sizes, rank)) &&
                 succeeded(api, RUNTIME(api, GetTensorMutableData)(value, &data));
  RUNTIME(api, ReleaseTensorTypeAndShapeInfo)(shape);
  if (!is_read) return false;
  *tensor = (Tensor){.type = (ElementType)type, .rank = rank, .data = data};
  for (size_t axis = 0; axis < rank; axis++) tensor->sizes[axis] = (size_t)sizes[axis];
  return true;
}

static const char* full_name(Reader* reader, const char* part, const char* field) {
  (void)snprintf(reader->name, sizeof reader->name, "%s%s%s", reader->block, part, field);
  return reader->name;
}

static bool has_integer(Reader* reader, const char* part, const char* field, int64_t* value) {
  const char* name = full_name(reader, part, field);
  const AnyFunction* api = reader->api;
  return succeeded(api, RUNTIME(api, KernelInfoGetAttribute_int64)(reader->info, name, value));
}

static int64_t integer(Reader* reader, const char* part, const char* field) {
  int64_t value = 0;
  return has_integer(reader, part, field, &value) ? value : 0;
}

static float real(Reader* reader, const char* part, const char* field, float otherwise) {
  const char* name = full_name(reader, part, field);
  const AnyFunction* api = reader->api;
  float value = 0;
  Status status = RUNTIME(api, KernelInfoGetAttribute_float)(reader->info, name, &value);
  return succeeded(api, status) ? value : otherwise;
}

// Its position among four.
static int choice(Reader* reader, const char* field, const char* const choices[4]) {
  const char* name = full_name(reader, "", field);
  const AnyFunction* api = reader->api;
  char text[NAME_SIZE];
  size_t size = sizeof text;
  if (succeeded(api,
                RUNTIME(api, KernelInfoGetAttribute_string)(reader->info, name, text, &size))) {
    for (int at = 0; at < 4; at++) {
      if (strcmp(text, choices[at]) == 0) return at;
    }
  }
  reader->problem = "a block's kind or activation is missing or unknown";
  return 0;
}

static size_t input_position(Reader* reader, const char* part, const char* field) {
  int64_t position = integer(reader, part, field);
  if (position >= 0 && (uint64_t)position < reader->inputs) return (size_t)position;
  reader->problem = "an attribute points to an input that the node lacks";
  return 0;
}

static Tensor constant(Reader* reader, const char* part, const char* field) {
  const AnyFunction* api = reader->api;
  size_t position = input_position(reader, part, field);
  Tensor tensor = {0};
  if (!position) return tensor;
  int is_constant = 0;
  const void* value = NULL;
  Status status =
      RUNTIME(api, KernelInfoGetConstantInput_tensor)(reader->info, position, &is_constant, &value);
  if (!succeeded(api, status) || !is_constant || !read_tensor(api, value, &tensor)) {
    reader->problem = "a weight is no constant tensor";
  }
  return tensor;
}

static LinearSpec read_linear(Reader* reader, const char* part) {
  return (LinearSpec){
      .weights = constant(reader, part, "weights"),
      .scales = constant(reader, part, "scales"),
      .bias = constant(reader, part, "bias"),
      .multiplier = constant(reader, part, "multiplier"),
      .shift = constant(reader, part, "shift"),
      .group = integer(reader, part, "group"),
  };
}

static BlockSpec read_block(Reader* reader) {
  static const char* const kinds[] = {"norm", "linear", "feed_forward", "attention"};
  static const char* const activations[] = {"gelu", "gelu_tanh", "relu", "silu"};
  BlockSpec spec = {
      .kind = (BlockKind)choice(reader, "kind", kinds),
      .norm.gain = constant(reader, "norm.", "gain"),
      .norm.bias = constant(reader, "norm.", "bias"),
      .norm.epsilon = real(reader, "norm.", "epsilon", 0),
      .norm.centres = integer(reader, "norm.", "centres") != 0,
      .first = read_linear(reader, "first."),
      .side = read_linear(reader, "side."),
      .last = read_linear(reader, "last."),
      .has_residual = integer(reader, "", "residual") != 0,
      .zeroes_nan = integer(reader, "", "zeroes_nan") != 0,
      .slope = real(reader, "", "slope", 1),
      .heads = integer(reader, "", "heads"),
  };
  spec.has_row = has_integer(reader, "", "row", &spec.row);
  if (spec.kind == FEED_FORWARD) {
    spec.activation = (Activation)choice(reader, "activation", activations);
  }
  return spec;
}

static const char* fill_node(Reader* reader, const Isa* isa, size_t count, BlockSpec* specs,
                             Node* node) {
  const AnyFunction* api = node->api = reader->api;
  const void* info = reader->info;
  if (!succeeded(api, RUNTIME(api, KernelInfo_GetInputCount)(info, &reader->inputs)) ||
      !succeeded(api, RUNTIME(api, KernelInfo_GetOutputCount)(info, &node->outputs)) ||
      !succeeded(api,
                 RUNTIME(api, KernelInfoGetAllocator)(info, DEFAULT_MEMORY, &node->allocator))) {
    return "ONNX Runtime does not describe the node";
  }
  node->mask = input_position(reader, "", "mask");
  node->least_length = integer(reader, "", "least_length");
  for (size_t at = 0; at < count; at++) {
    (void)snprintf(reader->block, sizeof reader->block, "block%zu.", at);
    specs[at] = read_block(reader);
    node->biases[at] = input_position(reader, "", "score_bias");
  }
  const char* problem = reader->problem;
  if (!problem) problem = build_stack(isa, specs, count, &node->stack);
  if (!problem && node->outputs > 1 && !node->stack->last_attention) {
    problem = "only a node with attention has further outputs";
  }
  return problem;
}

const char* read_node(const AnyFunction* api, const void* info, const Isa* isa, Node** read) {
  Reader reader = {.api = api, .info = info};
  int64_t count = integer(&reader, "", "blocks");
  if (count < 1 || count > MOST_BLOCKS) return "the number of blocks is out of range";
  Node* node = calloc(1, sizeof(Node) + (size_t)count * sizeof(size_t));
  BlockSpec* specs = calloc((size_t)count, sizeof(BlockSpec));
  const char* problem = "out of memory";
  if (node && specs) problem = fill_node(&reader, isa, (size_t)count, specs, node);
  free(specs);
  if (problem && node) free_node(node);
  *read = problem ? NULL : node;
  return problem;
}

void free_node(Node* node) {
  if (node->stack) free_stack(node->stack);
  if (node->allocator) RUNTIME(node->api, ReleaseAllocator)(node->allocator);
  free(node);
}
