// The custom operator ai.onnxsmith::Blocks. It computes on the session's own threads and memory.
#include <stdio.h>
#include <stdlib.h>

#include "call.h"
#include "node.h"

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

enum { MESSAGE_SIZE = 160, ANY_TYPE = 0 };

typedef struct {
  const Node* node;
  void* context;
} Running;

static const Isa* chosen_isa(void) {
  const char* forced = getenv("ONNXSMITH_KERNELS");
  return find_isa(forced && *forced ? forced : NULL);
}

static Status failure(const AnyFunction* api, const char* problem) {
  if (!problem) return NULL;
  char message[MESSAGE_SIZE];
  (void)snprintf(message, sizeof message, "onnxsmith's kernels: %s", problem);
  return RUNTIME(api, CreateStatus)(STATUS_FAIL, message);
}

static void* allocate(void* running, size_t bytes) {
  const Node* node = ((Running*)running)->node;
  void* memory = NULL;
  Status status = RUNTIME(node->api, AllocatorAlloc)(node->allocator, bytes, &memory);
  return succeeded(node->api, status) ? memory : NULL;
}

static void release(void* running, void* memory) {
  const Node* node = ((Running*)running)->node;
  succeeded(node->api, RUNTIME(node->api, AllocatorFree)(node->allocator, memory));
}

static void in_parallel(void* data, void (*job)(void*, size_t), size_t jobs, void* plan) {
  const Running* running = data;
  const AnyFunction* api = running->node->api;
  succeeded(api, RUNTIME(api, KernelContext_ParallelFor)(running->context, job, jobs, 0, plan));
}

static bool read_input(const Running* running, size_t position, Tensor* tensor) {
  const AnyFunction* api = running->node->api;
  const void* value = NULL;
  return succeeded(api, RUNTIME(api, KernelContext_GetInput)(running->context, position, &value)) &&
         read_tensor(api, value, tensor);
}

// NULL for an output that the node lacks, or that is empty.
static void* make_output(const Running* running, size_t position, const Tensor* shape,
                         bool* has_failed) {
  const AnyFunction* api = running->node->api;
  if (position >= running->node->outputs) return NULL;
  int64_t sizes[MOST_AXES] = {0};
  for (size_t axis = 0; axis < shape->rank; axis++) sizes[axis] = (int64_t)shape->sizes[axis];
  void *value = NULL, *data = NULL;
  Status status =
      RUNTIME(api, KernelContext_GetOutput)(running->context, position, sizes, shape->rank, &value);
  if (!succeeded(api, status) || !value ||
      !succeeded(api, RUNTIME(api, GetTensorMutableData)(value, &data))) {
    *has_failed = true;
  }
  return data;
}

static const char* run_node(Running* running, Tensor* biases) {
  const Node* node = running->node;
  Stack* stack = node->stack;
  Call call = {.least_length = node->least_length, .biases = biases};
  bool is_read = read_input(running, 0, &call.input) &&
                 (!node->mask || read_input(running, node->mask, &call.mask));
  for (size_t at = 0; at < stack->count; at++) {
    is_read = is_read && (!node->biases[at] || read_input(running, node->biases[at], &biases[at]));
  }
  if (!is_read) return "an input is no tensor of at most 8 axes";
  Tensor shape;
  const char* problem = check_call(stack, &call, &shape);
  if (problem) return problem;

  bool has_failed = false;
  call.output = make_output(running, 0, &shape, &has_failed);
  if (stack->last_attention) {
    shape = call.input;
    shape.sizes[2] = stack->last_attention->last.inputs;
    call.keys = make_output(running, 2, &shape, &has_failed);
    shape.rank = 2;
    call.computed = make_output(running, 1, &shape, &has_failed);
  }
  if (has_failed) return "an output cannot be made";
  return run_call(stack, &call, &(Host){running, allocate, release, in_parallel});
}

static Status compute(void* kernel, void* context) {
  const Node* node = kernel;
  Tensor* biases = calloc(node->stack->count, sizeof(Tensor));
  const char* problem = biases ? run_node(&(Running){node, context}, biases) : "out of memory";
  free(biases);
  return failure(node->api, problem);
}

static Status create(const void* self, const AnyFunction* api, const void* info, void** kernel) {
  const Isa* isa = chosen_isa();
  if (!isa) return failure(api, "this CPU lacks the instructions, or ONNXSMITH_KERNELS names none");
  Node* node = NULL;
  const char* problem = read_node(api, info, isa, &node);
  *kernel = node;
  return failure(api, problem);
}

static void destroy(void* kernel) {
  if (kernel) free_node(kernel);
}

static const char* name(const void* self) { return "Blocks"; }
static const char* provider(const void* self) { return "CPUExecutionProvider"; }
static size_t input_count(const void* self) { return 2; }
static size_t output_count(const void* self) { return 3; }
static int input_type(const void* self, size_t at) { return at ? ANY_TYPE : FLOAT32; }
static int output_type(const void* self, size_t at) { return at == 1 ? BOOL : FLOAT32; }
static int input_kind(const void* self, size_t at) { return at ? PORT_VARIADIC : PORT_REQUIRED; }
static int output_kind(const void* self, size_t at) { return at ? PORT_OPTIONAL : PORT_REQUIRED; }
static int default_memory(const void* self, size_t at) { return 0; }
static int zero(const void* self) { return 0; }
static int one(const void* self) { return 1; }

static const RuntimeOperator blocks_operator = {
    .version = ABI_VERSION,
    .name = name,
    .provider = provider,
    .input_type = input_type,
    .input_count = input_count,
    .output_type = output_type,
    .output_count = output_count,
    .destroy = destroy,
    .input_kind = input_kind,
    .output_kind = output_kind,
    .input_memory = default_memory,
    .least_variadic_inputs = one,
    .are_variadic_inputs_alike = zero,
    .create = create,
    .compute = compute,
    .first_opset = one,
    .last_opset = one,
};

// The instruction set that a new session would use, or NULL.
EXPORTED const char* onnxsmith_instruction_set(void) {
  const Isa* isa = chosen_isa();
  return isa ? isa->name : NULL;
}

// ONNX Runtime calls this as it loads the library.
EXPORTED Status RegisterCustomOps(void* options, const RuntimeBase* base) {
  // Sessions point to the domain for as long as they live, so all share one that is never freed.
  static void* _Atomic shared;
  const AnyFunction* api = base->api_of_version(ABI_VERSION);
  if (!api) return NULL;  // too old a runtime, which will then say that it lacks the operator
  void* domain = atomic_load(&shared);
  if (!domain) {
    Status status = RUNTIME(api, CreateCustomOpDomain)("ai.onnxsmith", &domain);
    if (!status) status = RUNTIME(api, CustomOpDomain_Add)(domain, &blocks_operator);
    if (status) return status;
    atomic_store(&shared, domain);
  }
  return RUNTIME(api, AddCustomOpDomain)(options, domain);
}
