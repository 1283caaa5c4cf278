// ferry for C99, and for any language that can call C. docs/c-api.md is its manual.
//
// A call returns a status, and writes its results only if that is FERRY_OK. A pointer may be null only where that is
// said, or where it points to no elements. Each handle that a call gives is the caller's to free, in any order.
// A device is a name such as "cpu" or "cuda:1". What a call does is said at its namesake in the C++ headers.
#ifndef FERRY_C_H
#define FERRY_C_H

#include <ferry/export.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ferry_tensor ferry_tensor;
typedef struct ferry_list ferry_list;  // of tensors, each with a name that may be empty
typedef struct ferry_group ferry_group;
typedef struct ferry_optimizer ferry_optimizer;
typedef struct ferry_step ferry_step;

struct CUstream_st;
struct DLManagedTensor;
struct DLManagedTensorVersioned;

typedef int32_t ferry_status;
enum {
  FERRY_OK = 0,
  FERRY_ERROR = 1,          // the call was refused, or failed; ferry stays usable
  FERRY_OUT_OF_MEMORY = 2,  // of a device or of the host
  FERRY_CHECK_FAILED = 3    // ferry_gradcheck found a wrong derivative
};

typedef int32_t ferry_dtype;
enum {
  FERRY_BOOL = 0,
  FERRY_U8,
  FERRY_I32,
  FERRY_I64,
  FERRY_F16,
  FERRY_BF16,
  FERRY_F32,
  FERRY_F64,
  FERRY_I8,
  FERRY_I16,
  FERRY_U16,
  FERRY_U32,
  FERRY_F8_E4M3,
  FERRY_F8_E5M2
};

// ---- The library

/// The message of the call that has just failed on this thread. It lasts until another fails, or until a callback.
FERRY_PUBLIC const char* ferry_last_error(void);
FERRY_PUBLIC const char* ferry_version(void);

FERRY_PUBLIC ferry_status ferry_set_num_threads(int count);
FERRY_PUBLIC ferry_status ferry_manual_seed(uint64_t seed);
FERRY_PUBLIC ferry_status ferry_cuda_device_count(int* count);
FERRY_PUBLIC ferry_status ferry_synchronize(const char* device);

/// SIZE_MAX lifts the limit.
FERRY_PUBLIC ferry_status ferry_set_memory_limit(const char* device, size_t bytes);
FERRY_PUBLIC ferry_status ferry_memory_stats(const char* device, size_t* live, size_t* peak, size_t* reserved);
FERRY_PUBLIC ferry_status ferry_empty_cache(const char* device);

// ---- Tensors. Like `free`, every function that frees takes null.

/// These copy row-major elements of `dtype`. `count` is how many fit `data`, and must be the tensor's number.
FERRY_PUBLIC ferry_status ferry_from_host(const void* data, ferry_dtype dtype, const int64_t* shape, size_t dims,
                                          const char* device, ferry_tensor** tensor);
FERRY_PUBLIC ferry_status ferry_to_host(const ferry_tensor* tensor, ferry_dtype dtype, void* data, size_t count);

/// The arrays last as long as the handle. Strides are in elements.
FERRY_PUBLIC ferry_status ferry_tensor_shape(const ferry_tensor* tensor, const int64_t** shape, size_t* dims);
FERRY_PUBLIC ferry_status ferry_tensor_strides(const ferry_tensor* tensor, const int64_t** strides, size_t* dims);
FERRY_PUBLIC ferry_status ferry_tensor_dtype(const ferry_tensor* tensor, ferry_dtype* dtype);
FERRY_PUBLIC ferry_status ferry_tensor_device(const ferry_tensor* tensor, char* name, size_t capacity);
FERRY_PUBLIC ferry_status ferry_tensor_requires_grad(const ferry_tensor* tensor, bool* required);
FERRY_PUBLIC void ferry_tensor_free(ferry_tensor* tensor);

// ---- Lists. One shares its tensors with the handles that were put in and taken out.

FERRY_PUBLIC ferry_status ferry_list_new(ferry_tensor* const* tensors, size_t count, ferry_list** list);
FERRY_PUBLIC ferry_status ferry_list_append(ferry_list* list, const char* name, const ferry_tensor* tensor);
FERRY_PUBLIC ferry_status ferry_list_size(const ferry_list* list, size_t* size);

/// A new handle, or null for an entry that has no tensor.
FERRY_PUBLIC ferry_status ferry_list_get(const ferry_list* list, size_t index, ferry_tensor** tensor);

/// The name lasts until the list changes.
FERRY_PUBLIC ferry_status ferry_list_name(const ferry_list* list, size_t index, const char** name);
FERRY_PUBLIC void ferry_list_free(ferry_list* list);

// ---- Ops, by name. As in Python, arguments go by position and then by name, and those with a default may be left out.

enum {
  FERRY_ARG_NONE = 0,  // the default, or an undefined tensor
  FERRY_ARG_BOOL,      // in `integer`
  FERRY_ARG_INT,       // likewise; also a dtype, or a list of one
  FERRY_ARG_REAL,
  FERRY_ARG_INTS,   // `pointer` to `integer` values of int64_t
  FERRY_ARG_REALS,  // or of double
  FERRY_ARG_TEXT,   // this and the rest are in `pointer`
  FERRY_ARG_TENSOR,
  FERRY_ARG_LIST,
  FERRY_ARG_GROUP
};

typedef struct ferry_arg {
  const char* name;  // null for one that goes by position
  int32_t kind;
  int64_t integer;
  double real;
  const void* pointer;
} ferry_arg;

/// For an op that gives one tensor, or with a null `result` for one that gives nothing.
FERRY_PUBLIC ferry_status ferry_call(const char* op, const ferry_arg* args, size_t count, ferry_tensor** result);

/// For any op that gives tensors.
FERRY_PUBLIC ferry_status ferry_call_list(const char* op, const ferry_arg* args, size_t count, ferry_list** results);

/// Every op and optimizer, as "sum(x: tensor, dim?: ints, keepdim: bool = false) -> tensor". The text is never freed.
FERRY_PUBLIC ferry_status ferry_signatures(const char* const** signatures, size_t* count);

// ---- Gradients. The op "backward" runs a backward pass, and the op "grad" gives gradients without storing them.

/// A leaf's gradient, or null until a backward has reached it.
FERRY_PUBLIC ferry_status ferry_tensor_grad(const ferry_tensor* tensor, ferry_tensor** gradient);

/// Of the calling thread.
FERRY_PUBLIC ferry_status ferry_set_grad_enabled(bool enabled);
FERRY_PUBLIC ferry_status ferry_is_grad_enabled(bool* enabled);

/// Appends its results to `outputs`. Both lists are ferry's.
typedef ferry_status (*ferry_function)(void* context, const ferry_list* inputs, ferry_list* outputs);

/// `args` may give order, eps, atol and rtol. With FERRY_CHECK_FAILED the message names the worst derivative.
FERRY_PUBLIC ferry_status ferry_gradcheck(ferry_function function, void* context, const ferry_list* inputs,
                                          const ferry_arg* args, size_t count);

// ---- Autocast, of the calling thread. FERRY_BF16 or FERRY_F16 switches it on, and FERRY_F32 off.

FERRY_PUBLIC ferry_status ferry_set_autocast(ferry_dtype dtype);
FERRY_PUBLIC ferry_status ferry_get_autocast(ferry_dtype* dtype);

// ---- Compiled steps. `function` runs only when it is traced, so what it reads through `context` is fixed then.

/// `args` may give cache_size, check and memory_budget. `context` must last as long as the step.
FERRY_PUBLIC ferry_status ferry_compile(ferry_function function, void* context, const ferry_arg* args, size_t count,
                                        ferry_step** step);

/// Has the effect of one call of the function, and returns its status if that fails. Either list may be null, for none.
FERRY_PUBLIC ferry_status ferry_step_call(ferry_step* step, const ferry_list* inputs, ferry_list** outputs);
FERRY_PUBLIC ferry_status ferry_step_traces(const ferry_step* step, size_t* traces);
FERRY_PUBLIC void ferry_step_free(ferry_step* step);

// ---- Optimizers: "SGD", "Adam", "AdamW", "RMSprop" or "Muon", with a list of parameters as the first argument

FERRY_PUBLIC ferry_status ferry_optimizer_new(const char* name, const ferry_arg* args, size_t count,
                                              ferry_optimizer** optimizer);
FERRY_PUBLIC ferry_status ferry_optimizer_step(ferry_optimizer* optimizer);
FERRY_PUBLIC ferry_status ferry_optimizer_zero_grad(ferry_optimizer* optimizer);
FERRY_PUBLIC ferry_status ferry_optimizer_set_lr(ferry_optimizer* optimizer, double lr);
FERRY_PUBLIC ferry_status ferry_optimizer_state_dict(const ferry_optimizer* optimizer, ferry_list** state);
FERRY_PUBLIC ferry_status ferry_optimizer_load_state_dict(ferry_optimizer* optimizer, const ferry_list* state);
FERRY_PUBLIC void ferry_optimizer_free(ferry_optimizer* optimizer);

// ---- Groups, for the ops whose names start with "comm.". `devices` is a list such as "cuda:0,cuda:1".

FERRY_PUBLIC ferry_status ferry_group_new(const char* devices, ferry_group** group);

/// All processes of the job. With an empty `devices`, each takes its default.
FERRY_PUBLIC ferry_status ferry_group_world(const char* devices, ferry_group** group);
FERRY_PUBLIC ferry_status ferry_group_size(const ferry_group* group, int* size);

/// Those that this process owns. The array lasts as long as the handle.
FERRY_PUBLIC ferry_status ferry_group_ranks(const ferry_group* group, const int** ranks, size_t* count);
FERRY_PUBLIC void ferry_group_free(ferry_group* group);

// ---- The host's memory and streams, as in <ferry/interop.h>. A null stream is CUDA's default one.

/// `strides` and `deleter` may be null. The deleter is given `context`, and is never called if this fails.
FERRY_PUBLIC ferry_status ferry_from_blob(void* data, ferry_dtype dtype, const int64_t* shape, const int64_t* strides,
                                          size_t dims, const char* device, bool read_only, void (*deleter)(void*),
                                          void* context, ferry_tensor** tensor);
FERRY_PUBLIC ferry_status ferry_data_ptr(const ferry_tensor* tensor, void** data);
FERRY_PUBLIC ferry_status ferry_hand_to_stream(const ferry_tensor* tensor, struct CUstream_st* stream);
FERRY_PUBLIC ferry_status ferry_take_from_stream(const ferry_tensor* tensor, struct CUstream_st* stream);

FERRY_PUBLIC ferry_status ferry_to_dlpack(const ferry_tensor* tensor, struct CUstream_st* stream,
                                          struct DLManagedTensorVersioned** managed);
FERRY_PUBLIC ferry_status ferry_from_dlpack(struct DLManagedTensorVersioned* managed, struct CUstream_st* stream,
                                            ferry_tensor** tensor);
FERRY_PUBLIC ferry_status ferry_to_dlpack_unversioned(const ferry_tensor* tensor, struct CUstream_st* stream,
                                                      struct DLManagedTensor** managed);
FERRY_PUBLIC ferry_status ferry_from_dlpack_unversioned(struct DLManagedTensor* managed, struct CUstream_st* stream,
                                                        ferry_tensor** tensor);

// ---- Ways to write arguments

// NOLINTBEGIN(modernize-use-nullptr)
static inline ferry_arg ferry_arg_of(int32_t kind, int64_t integer, double real, const void* pointer) {
  const ferry_arg arg = {NULL, kind, integer, real, pointer};
  return arg;
}
static inline ferry_arg ferry_arg_none(void) { return ferry_arg_of(FERRY_ARG_NONE, 0, 0, NULL); }
static inline ferry_arg ferry_arg_bool(bool value) { return ferry_arg_of(FERRY_ARG_BOOL, value, 0, NULL); }
static inline ferry_arg ferry_arg_int(int64_t value) { return ferry_arg_of(FERRY_ARG_INT, value, 0, NULL); }
static inline ferry_arg ferry_arg_real(double value) { return ferry_arg_of(FERRY_ARG_REAL, 0, value, NULL); }
// NOLINTEND(modernize-use-nullptr)
static inline ferry_arg ferry_arg_ints(const int64_t* values, int64_t count) {
  return ferry_arg_of(FERRY_ARG_INTS, count, 0, values);
}
static inline ferry_arg ferry_arg_reals(const double* values, int64_t count) {
  return ferry_arg_of(FERRY_ARG_REALS, count, 0, values);
}
static inline ferry_arg ferry_arg_text(const char* text) { return ferry_arg_of(FERRY_ARG_TEXT, 0, 0, text); }
static inline ferry_arg ferry_arg_tensor(const ferry_tensor* x) { return ferry_arg_of(FERRY_ARG_TENSOR, 0, 0, x); }
static inline ferry_arg ferry_arg_list(const ferry_list* list) { return ferry_arg_of(FERRY_ARG_LIST, 0, 0, list); }
static inline ferry_arg ferry_arg_group(const ferry_group* group) { return ferry_arg_of(FERRY_ARG_GROUP, 0, 0, group); }
static inline ferry_arg ferry_arg_named(const char* name, ferry_arg arg) {
  arg.name = name;
  return arg;
}

#ifdef __cplusplus
}
#else
/// An array of arguments and its length: ferry_call("relu", FERRY_ARGS(ferry_arg_tensor(x)), &y).
#define FERRY_ARGS(...) (const ferry_arg[]){__VA_ARGS__}, sizeof((const ferry_arg[]){__VA_ARGS__}) / sizeof(ferry_arg)
#endif

#endif  // FERRY_C_H
