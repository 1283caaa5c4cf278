// The functions of tensors, optimizers and groups.
#include <ferry/autograd.h>
#include <ferry/create.h>
#include <ferry/interop.h>
#include <ferry/precision.h>

#include <new>

#include "capi/boundary.h"
#include "engine/dispatch/stages/built_in.h"
#include "engine/interop/blob.h"

using namespace ferry;
using namespace ferry::capi;

namespace {

/// The handle is made first: once `make` has taken over the host's memory, nothing may fail.
template <class Make>
void give(const Checks& need, ferry_tensor** tensor, const Make& make) {
  ferry_tensor*& result = need(tensor, "tensor");
  auto handle = std::make_unique<ferry_tensor>();
  handle->value = make();
  result = handle.release();
}

void lend(const Checks& need, const Shape& values, const int64_t** first, size_t* dims) {
  size_t& count = need(dims, "dims");
  need(first, "the array's pointer") = values.data();
  count = values.size();
}

}  // namespace

// ---- Tensors

ferry_status ferry_from_host(const void* data, ferry_dtype dtype, const int64_t* shape, size_t dims, const char* device,
                             ferry_tensor** tensor) {
  return guarded(__func__, [&](Checks need) {
    give(need, tensor, [&] {
      return from_host(data, need.dtype(dtype), need.shape(shape, dims, "shape"), {.device = need.device(device)});
    });
  });
}

ferry_status ferry_to_host(const ferry_tensor* tensor, ferry_dtype dtype, void* data, size_t count) {
  return guarded(__func__, [&](Checks need) {
    const Tensor& x = need.tensor(tensor);
    if (count != static_cast<size_t>(x.numel())) {
      fail(need.call, "the count is ", count, " and the tensor has shape ", x.shape(), "; make room for ", x.numel());
    }
    const NoGrad no_grad;
    interop::wrap(need.call, data, need.dtype(dtype), x.shape(), {}).copy_(x);
  });
}

ferry_status ferry_tensor_shape(const ferry_tensor* tensor, const int64_t** shape, size_t* dims) {
  return guarded(__func__, [&](Checks need) { lend(need, need.tensor(tensor).shape(), shape, dims); });
}

ferry_status ferry_tensor_strides(const ferry_tensor* tensor, const int64_t** strides, size_t* dims) {
  return guarded(__func__, [&](Checks need) { lend(need, need.tensor(tensor).strides(), strides, dims); });
}

ferry_status ferry_tensor_dtype(const ferry_tensor* tensor, ferry_dtype* dtype) {
  return guarded(__func__, [&](Checks need) { need(dtype, "dtype") = static_cast<int>(need.tensor(tensor).dtype()); });
}

ferry_status ferry_tensor_device(const ferry_tensor* tensor, char* name, size_t capacity) {
  return guarded(__func__, [&](Checks need) {
    const std::string text = to_string(need.tensor(tensor).device());
    if (capacity <= text.size()) fail(need.call, "the capacity is ", capacity, "; make room for ", text.size() + 1);
    name[text.copy(&need(name, "name"), text.size())] = '\0';
  });
}

ferry_status ferry_tensor_requires_grad(const ferry_tensor* tensor, bool* required) {
  return guarded(__func__, [&](Checks need) { need(required, "required") = need.tensor(tensor).requires_grad(); });
}

ferry_status ferry_tensor_grad(const ferry_tensor* tensor, ferry_tensor** gradient) {
  return guarded(__func__, [&](Checks need) {
    ferry_tensor*& result = need(gradient, "gradient");
    result = handle_of(need.tensor(tensor).grad());
  });
}

void ferry_tensor_free(ferry_tensor* tensor) { delete tensor; }

ferry_status ferry_set_grad_enabled(bool enabled) {
  return guarded(__func__, [&](Checks /*need*/) { set_grad_enabled(enabled); });
}

ferry_status ferry_is_grad_enabled(bool* enabled) {
  return guarded(__func__, [&](Checks need) { need(enabled, "enabled") = is_grad_enabled(); });
}

ferry_status ferry_set_autocast(ferry_dtype dtype) {
  return guarded(__func__, [&](Checks need) {
    const DType given = need.dtype(dtype);
    if (given != bf16 && given != f16 && given != f32) {
      fail(need.call, "the dtype is ", given, "; use FERRY_BF16 or FERRY_F16, or FERRY_F32 to switch it off");
    }
    alignas(Autocast) std::byte scope[sizeof(Autocast)];  // it is opened, and never closed
    new (scope) Autocast(given == f32 ? std::nullopt : std::optional(given));
  });
}

ferry_status ferry_get_autocast(ferry_dtype* dtype) {
  return guarded(__func__,
                 [&](Checks need) { need(dtype, "dtype") = static_cast<int>(autocast_dtype().value_or(f32)); });
}

// ---- The host's memory and streams

ferry_status ferry_from_blob(void* data, ferry_dtype dtype, const int64_t* shape, const int64_t* strides, size_t dims,
                             const char* device, bool read_only, void (*deleter)(void*), void* context,
                             ferry_tensor** tensor) {
  return guarded(__func__, [&](Checks need) {
    BlobOptions options{.device = need.device(device), .read_only = read_only};
    if (strides != nullptr) options.strides = need.shape(strides, dims, "strides");
    if (deleter != nullptr) options.deleter = [deleter, context](void* /*data*/) { deleter(context); };
    give(need, tensor, [&] { return from_blob(data, need.dtype(dtype), need.shape(shape, dims, "shape"), options); });
  });
}

ferry_status ferry_data_ptr(const ferry_tensor* tensor, void** data) {
  return guarded(__func__, [&](Checks need) { need(data, "data") = data_ptr(need.tensor(tensor)); });
}

ferry_status ferry_hand_to_stream(const ferry_tensor* tensor, CUstream_st* stream) {
  return guarded(__func__, [&](Checks need) { hand_to_stream(need.tensor(tensor), stream); });
}

ferry_status ferry_take_from_stream(const ferry_tensor* tensor, CUstream_st* stream) {
  return guarded(__func__, [&](Checks need) { take_from_stream(need.tensor(tensor), stream); });
}

ferry_status ferry_to_dlpack(const ferry_tensor* tensor, CUstream_st* stream, DLManagedTensorVersioned** managed) {
  return guarded(__func__, [&](Checks need) {
    DLManagedTensorVersioned*& result = need(managed, "managed");
    result = to_dlpack(need.tensor(tensor), stream);
  });
}

ferry_status ferry_to_dlpack_unversioned(const ferry_tensor* tensor, CUstream_st* stream, DLManagedTensor** managed) {
  return guarded(__func__, [&](Checks need) {
    DLManagedTensor*& result = need(managed, "managed");
    result = to_dlpack_unversioned(need.tensor(tensor), stream);
  });
}

ferry_status ferry_from_dlpack(DLManagedTensorVersioned* managed, CUstream_st* stream, ferry_tensor** tensor) {
  return guarded(__func__, [&](Checks need) { give(need, tensor, [&] { return from_dlpack(managed, stream); }); });
}

ferry_status ferry_from_dlpack_unversioned(DLManagedTensor* managed, CUstream_st* stream, ferry_tensor** tensor) {
  return guarded(__func__, [&](Checks need) { give(need, tensor, [&] { return from_dlpack(managed, stream); }); });
}

// ---- Optimizers

ferry_status ferry_optimizer_step(ferry_optimizer* optimizer) {
  return guarded(__func__, [&](Checks need) { need(optimizer, "optimizer").value->step(); });
}

ferry_status ferry_optimizer_zero_grad(ferry_optimizer* optimizer) {
  return guarded(__func__, [&](Checks need) { need(optimizer, "optimizer").value->zero_grad(); });
}

ferry_status ferry_optimizer_set_lr(ferry_optimizer* optimizer, double lr) {
  return guarded(__func__, [&](Checks need) { need(optimizer, "optimizer").value->set_lr(lr); });
}

ferry_status ferry_optimizer_state_dict(const ferry_optimizer* optimizer, ferry_list** state) {
  return guarded(__func__, [&](Checks need) {
    ferry_list*& result = need(state, "state");
    result = new ferry_list(need(optimizer, "optimizer").value->state_dict());
  });
}

ferry_status ferry_optimizer_load_state_dict(ferry_optimizer* optimizer, const ferry_list* state) {
  return guarded(__func__, [&](Checks need) {
    need(optimizer, "optimizer").value->load_state_dict(need(state, "state").by_name(need.call));
  });
}

void ferry_optimizer_free(ferry_optimizer* optimizer) { delete optimizer; }

// ---- Groups

ferry_status ferry_group_new(const char* devices, ferry_group** group) {
  return guarded(__func__, [&](Checks need) {
    ferry_group*& result = need(group, "group");
    result = new ferry_group{comm::Group(parse_devices(need.text(devices, "devices")))};
  });
}

ferry_status ferry_group_world(const char* devices, ferry_group** group) {
  return guarded(__func__, [&](Checks need) {
    ferry_group*& result = need(group, "group");
    const std::string_view names = need.text(devices, "devices");
    result = new ferry_group{comm::world({names.empty() ? std::vector<Device>() : parse_devices(names)})};
  });
}

ferry_status ferry_group_size(const ferry_group* group, int* size) {
  return guarded(__func__, [&](Checks need) { need(size, "size") = need(group, "group").value.size(); });
}

ferry_status ferry_group_ranks(const ferry_group* group, const int** ranks, size_t* count) {
  return guarded(__func__, [&](Checks need) {
    const std::vector<int>& owned = need(group, "group").value.ranks();
    size_t& size = need(count, "count");
    need(ranks, "ranks") = owned.data();
    size = owned.size();
  });
}

void ferry_group_free(ferry_group* group) { delete group; }
