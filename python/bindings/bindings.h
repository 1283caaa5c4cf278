// What the files of the extension module share. It holds only what needs C++: the package in ../ferry/ gives that
// PyTorch's call forms.
#pragma once

#include <ferry/mesh.h>
#include <ferry/tensor.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <sstream>
#include <string>
#include <variant>
#include <vector>

#include "python/bindings/gil.h"

namespace nb = nanobind;

namespace ferry::python {

using namespace nb::literals;
using std::int64_t;
using List = std::vector<Tensor>;

/// Goes with every call that may compute, wait or take a lock.
inline constexpr nb::call_guard<WithoutGil> kNoGil;

/// What a `ferry.Tensor` holds. A tensor has at most one at a time, so `is`, `id` and sets work as in PyTorch.
struct TensorObject : Tensor {
  TensorObject(Tensor tensor, PyObject* self);
  TensorObject(const TensorObject&) = delete;
  TensorObject& operator=(const TensorObject&) = delete;
  ~TensorObject();

  PyObject* self;
};

/// The tensor's object, or None for an undefined one. If it has none yet, that gets `type`, by default `Tensor`.
nb::object to_python(const Tensor& tensor, nb::handle type = {});

/// These give nothing for any other object. NumPy's scalars count as numbers.
const Tensor* tensor_in(nb::handle object);
std::optional<Scalar> number_in(nb::handle object);

/// From a number, or from sequences of them that are nested evenly.
Tensor from_values(nb::handle values, const Options& options);

/// An `Operand` that keeps its tensor.
struct TensorOrNumber {
  operator Operand() const { return tensor.defined() ? Operand(tensor) : Operand(number); }

  Tensor tensor;
  Scalar number;
};

/// Whatever can be given for a device.
using Place = std::variant<std::string, Device, comm::Group, comm::Mesh>;
Device device_of(const Place& place);
std::optional<Device> device_of(const std::optional<Place>& place);
std::vector<Device> devices_of(const std::vector<Place>& places);

template <class T>
std::string printed(const T& value) {
  std::ostringstream text;
  text << value;
  return text.str();
}

void bind_devices(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_operators(nb::class_<TensorObject>& tensor);
void bind_values(nb::module_& module, nb::class_<TensorObject>& tensor);
void bind_dlpack(nb::module_& module, nb::class_<TensorObject>& tensor);
void bind_table(nb::module_& module);
void bind_autograd(nb::module_& module);
void bind_compile(nb::module_& module);
void bind_groups(nb::module_& module);
void bind_collectives(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_data(nb::module_& module);
void bind_training(nb::module_& module);
void bind_models(nb::module_& module);

}  // namespace ferry::python

namespace nanobind::detail {

template <>
struct type_caster<ferry::Tensor> {
  NB_TYPE_CASTER(ferry::Tensor, const_name<ferry::python::TensorObject>())

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const ferry::Tensor* tensor = ferry::python::tensor_in(source);
    value = tensor != nullptr ? *tensor : ferry::Tensor();
    return tensor != nullptr || source.is_none();
  }

  static handle from_cpp(const ferry::Tensor& tensor, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return ferry::python::to_python(tensor).release();
  }
};

template <>
struct type_caster<ferry::python::TensorOrNumber> {
  NB_TYPE_CASTER(ferry::python::TensorOrNumber, const_name<ferry::python::TensorObject>() + const_name(" | float"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    if (const ferry::Tensor* tensor = ferry::python::tensor_in(source)) {
      value.tensor = *tensor;
      return true;
    }
    const std::optional<ferry::Scalar> number = ferry::python::number_in(source);
    value.number = number.value_or(0);
    return number.has_value();
  }
};

template <>
struct type_caster<ferry::Shape> {
  NB_TYPE_CASTER(ferry::Shape, io_name("collections.abc.Sequence[int]", "tuple[int, ...]"))

  bool from_python(handle source, std::uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<std::vector<std::int64_t>> sizes;
    if (!sizes.from_python(source, flags, cleanup)) return false;
    value = sizes.value;
    return true;
  }

  static handle from_cpp(const ferry::Shape& shape, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    PyObject* sizes = PyTuple_New(std::ssize(shape));
    for (Py_ssize_t i = 0; sizes != nullptr && i < std::ssize(shape); ++i) {
      PyTuple_SetItem(sizes, i, PyLong_FromLongLong(shape[i]));
    }
    return sizes;
  }
};

}  // namespace nanobind::detail
