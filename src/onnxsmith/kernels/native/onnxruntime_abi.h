// The few parts of ONNX Runtime's C interface that the operator uses. Its wheel has no header, and
// it never moves an entry of these tables. A test compares the positions with the real header's.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { ABI_VERSION = 18, STATUS_FAIL = 1 };
enum { PORT_REQUIRED, PORT_OPTIONAL, PORT_VARIADIC };

typedef void* Status;  // NULL for success
typedef void (*AnyFunction)(void);

// Each function's name, its position in the table, its result and its parameters.
#define RUNTIME_FUNCTIONS(X)                                                                      \
  X(CreateStatus, 0, Status, int, const char*)                                                    \
  X(CreateCustomOpDomain, 26, Status, const char*, void**)                                        \
  X(CustomOpDomain_Add, 27, Status, void*, const void*)                                           \
  X(AddCustomOpDomain, 28, Status, void*, void*)                                                  \
  X(GetTensorMutableData, 51, Status, const void*, void**)                                        \
  X(GetTensorElementType, 60, Status, const void*, int*)                                          \
  X(GetDimensionsCount, 61, Status, const void*, size_t*)                                         \
  X(GetDimensions, 62, Status, const void*, int64_t*, size_t)                                     \
  X(GetTensorTypeAndShape, 65, Status, const void*, void**)                                       \
  X(AllocatorAlloc, 75, Status, void*, size_t, void**)                                            \
  X(AllocatorFree, 76, Status, void*, void*)                                                      \
  X(KernelInfoGetAttribute_float, 85, Status, const void*, const char*, float*)                   \
  X(KernelInfoGetAttribute_int64, 86, Status, const void*, const char*, int64_t*)                 \
  X(KernelInfoGetAttribute_string, 87, Status, const void*, const char*, char*, size_t*)          \
  X(KernelContext_GetInput, 90, Status, const void*, size_t, const void**)                        \
  X(KernelContext_GetOutput, 91, Status, void*, size_t, const int64_t*, size_t, void**)           \
  X(ReleaseStatus, 93, void, Status)                                                              \
  X(ReleaseTensorTypeAndShapeInfo, 99, void, void*)                                               \
  X(ReleaseAllocator, 132, void, void*)                                                           \
  X(KernelInfo_GetInputCount, 230, Status, const void*, size_t*)                                  \
  X(KernelInfo_GetOutputCount, 231, Status, const void*, size_t*)                                 \
  X(KernelInfoGetConstantInput_tensor, 249, Status, const void*, size_t, int*, const void**)      \
  X(KernelContext_ParallelFor, 274, Status, const void*, void (*)(void*, size_t), size_t, size_t, \
    void*)                                                                                        \
  X(KernelInfoGetAllocator, 278, Status, const void*, int, void**)

#define DECLARE_FUNCTION(name, position, result, ...) \
  enum { name##_position = (position) };              \
  typedef result (*name##_type)(__VA_ARGS__);
RUNTIME_FUNCTIONS(DECLARE_FUNCTION)

#define RUNTIME(api, name) ((name##_type)(api)[name##_position])

typedef struct {
  const AnyFunction* (*api_of_version)(uint32_t);
} RuntimeBase;

typedef struct {
  uint32_t version;
  AnyFunction create_without_status;
  const char* (*name)(const void*);
  const char* (*provider)(const void*);
  int (*input_type)(const void*, size_t);
  size_t (*input_count)(const void*);
  int (*output_type)(const void*, size_t);
  size_t (*output_count)(const void*);
  AnyFunction compute_without_status;
  void (*destroy)(void*);
  int (*input_kind)(const void*, size_t);
  int (*output_kind)(const void*, size_t);
  int (*input_memory)(const void*, size_t);
  int (*least_variadic_inputs)(const void*);
  int (*are_variadic_inputs_alike)(const void*);
  AnyFunction least_variadic_outputs, are_variadic_outputs_alike;
  Status (*create)(const void*, const AnyFunction*, const void*, void**);
  Status (*compute)(void*, void*);
  AnyFunction infer_shapes;
  int (*first_opset)(const void*);
  int (*last_opset)(const void*);
  AnyFunction in_place[2], aliases[2];
} RuntimeOperator;
