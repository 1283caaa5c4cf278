// DLPack's capsules. ../ferry/_interop.py speaks the protocol around them.
#include <dlpack/dlpack.h>

#include "engine/interop/blob.h"
#include "kernels/runtime/foreign.h"
#include "python/bindings/bindings.h"

namespace ferry::python {
namespace {

template <class Managed>
constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;

// A consumer renames a capsule when it takes over the tensor.
template <class Managed>
constexpr const char* kFresh = kVersioned<Managed> ? "dltensor_versioned" : "dltensor";
template <class Managed>
constexpr const char* kUsed = kVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

/// Null unless the capsule has such a tensor to give.
template <class Managed>
Managed* content_of(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kFresh<Managed>) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule, kFresh<Managed>));
}

template <class Managed>
nb::object capsule_of(Managed* managed) {
  PyObject* capsule = PyCapsule_New(managed, kFresh<Managed>, [](PyObject* self) {
    const nb::error_scope outer;
    if (auto* unused = content_of<Managed>(self)) unused->deleter(unused);
  });
  if (capsule != nullptr) return nb::steal(capsule);
  managed->deleter(managed);
  throw nb::python_error();
}

nb::object to_capsule(const Tensor& x, std::uintptr_t handle, bool versioned) {
  auto* stream = reinterpret_cast<CUstream_st*>(handle);
  return versioned ? capsule_of(without_gil([&] { return to_dlpack(x, stream); }))
                   : capsule_of(without_gil([&] { return to_dlpack_unversioned(x, stream); }));
}

template <class Managed>
Tensor take_over(PyObject* capsule, Managed* managed) {
  PyCapsule_SetName(capsule, kUsed<Managed>);  // while no other thread can take it too
  try {
    return without_gil([&] { return from_dlpack(managed); });
  } catch (...) {
    PyCapsule_SetName(capsule, kFresh<Managed>);
    throw;
  }
}

Tensor from_capsule(nb::handle capsule) {
  if (auto* managed = content_of<DLManagedTensorVersioned>(capsule.ptr())) return take_over(capsule.ptr(), managed);
  if (auto* managed = content_of<DLManagedTensor>(capsule.ptr())) return take_over(capsule.ptr(), managed);
  throw nb::type_error("from_dlpack: pass an array that has __dlpack__, or a capsule that has not been used");
}

/// Virtual GPUs share a real one, and the consumer needs that one's number.
std::pair<int, int> dlpack_device(const Tensor& x) {
  if (x.device().is_group())
    fail("__dlpack_device__", "the tensor is on ", x.device(), "; move it to one device with .to");
  std::pair<int, int> device{kDLCPU, 0};
  interop::on_gpu(x.device(), [&](auto& stream) { device = {kDLCUDA, ordinal_of(stream)}; });
  return device;
}

}  // namespace

void bind_dlpack(nb::module_& module, nb::class_<TensorObject>& tensor) {
  tensor.def("__dlpack_device__", dlpack_device, kNoGil)
      .def(
          "data_ptr", [](const Tensor& self) { return reinterpret_cast<std::uintptr_t>(data_ptr(self)); }, kNoGil,
          "The address of the first element.");
  module.def("to_capsule", to_capsule).def("from_capsule", from_capsule);
}

}  // namespace ferry::python
