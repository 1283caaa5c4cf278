// Python's numbers, lists and bytes, into tensors and out of them.
#include <ferry/autograd.h>
#include <ferry/create.h>
#include <ferry/interop.h>

#include "engine/tensor/check.h"
#include "python/bindings/bindings.h"

namespace ferry::python {
namespace {

std::optional<Scalar> builtin_number(PyObject* object) {
  if (PyBool_Check(object)) return object == Py_True;
  if (PyFloat_Check(object)) return PyFloat_AsDouble(object);
  if (!PyLong_Check(object)) return std::nullopt;
  int overflow = 0;
  const long long whole = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 ? std::optional<Scalar>(whole) : std::nullopt;
}

/// The numbers of nested sequences, in row-major order.
class Flattened {
 public:
  explicit Flattened(nb::handle values) { add(values, 0); }

  Tensor to_tensor(Options options) const {
    if (!options.dtype) options.dtype = numbers_.empty() || widest_ == f64 ? f32 : widest_;
    return widest_ == f64 ? tensor(all(&Scalar::real), shape_, options) : tensor(all(&Scalar::whole), shape_, options);
  }

 private:
  static constexpr std::size_t kDeepest = 64;  // a list may hold itself

  template <class T>
  std::vector<T> all(T (Scalar::*read)() const) const {
    std::vector<T> values;
    values.reserve(numbers_.size());
    for (const Scalar& number : numbers_) values.push_back((number.*read)());
    return values;
  }

  void add(nb::handle values, std::size_t depth) {
    if (const std::optional<Scalar> number = number_in(values)) {
      if (depth != shape_.size()) refuse_ragged(depth);
      widest_ = promote_types(widest_, number->dtype());
      numbers_.push_back(*number);
    } else if (nb::isinstance<nb::list>(values) || nb::isinstance<nb::tuple>(values)) {
      const auto length = static_cast<int64_t>(nb::len(values));
      if (depth == shape_.size() && numbers_.empty() && depth < kDeepest) shape_.push_back(length);
      if (depth >= shape_.size() || shape_[depth] != length) refuse_ragged(depth);
      for (const nb::handle entry : values) add(entry, depth + 1);
    } else if (nb::hasattr(values, "tolist")) {
      add(values.attr("tolist")(), depth);
    } else if (values.type().is(&PyRange_Type)) {
      add(nb::list(values), depth);
    } else {
      throw nb::type_error(concat("tensor: a value is of type ", nb::inst_name(values).c_str(),
                                  "; pass numbers of at most 64 bits, or lists of them")
                               .c_str());
    }
  }

  [[noreturn]] void refuse_ragged(std::size_t depth) const {
    fail("tensor", "the lists differ at depth ", depth, " from the first, of shape ", shape_,
         "; pad them to one shape");
  }

  Shape shape_;
  std::vector<Scalar> numbers_;
  DType widest_ = boolean;
};

template <class T>
nb::object nested(const Shape& shape, std::size_t dim, typename std::vector<T>::const_iterator& next) {
  if (dim == shape.size()) return nb::cast(T{*next++});
  nb::list entries;
  for (int64_t i = 0; i < shape[dim]; ++i) entries.append(nested<T>(shape, dim + 1, next));
  return entries;
}

/// Calls `read` with a value of the C++ type that is to become Python's number.
template <class Read>
nb::object by_kind(DType dtype, const Read& read) {
  return dtype == boolean ? read(false) : is_floating(dtype) ? read(0.0) : read(int64_t{0});
}

nb::object only_element(const Tensor& x) {
  return by_kind(x.dtype(), [&]<class T>(T) { return nb::cast(without_gil([&] { return x.item<T>(); })); });
}

nb::object as_lists(const Tensor& x) {
  return by_kind(x.dtype(), [&]<class T>(T) {
    const std::vector<T> values = without_gil([&] { return x.to_vector<T>(); });
    auto next = values.begin();
    return nested<T>(x.shape(), 0, next);
  });
}

nb::bytes as_bytes(const Tensor& x) {
  std::vector<std::byte> memory(x.numel() * itemsize(x.dtype()));
  without_gil([&] {
    const NoGrad no_grad;
    from_blob(memory.data(), x.dtype(), x.shape()).copy_(x);
  });
  return nb::bytes(memory.data(), memory.size());
}

Tensor from_bytes(const nb::bytes& memory, DType dtype, const Shape& shape) {
  const auto count = static_cast<std::size_t>(checked_numel("from_bytes", shape));
  if (memory.size() != count * itemsize(dtype)) fail("from_bytes", memory.size(), " bytes are not ", dtype, shape);
  const char* data = memory.c_str();
  return without_gil([&] { return from_host(data, dtype, shape); });
}

}  // namespace

std::optional<Scalar> number_in(nb::handle object) {
  if (const std::optional<Scalar> number = builtin_number(object.ptr())) return number;
  if (PyNumber_Check(object.ptr()) == 0 || nb::hasattr(object, "__len__")) return std::nullopt;
  const nb::object item = nb::steal(PyObject_CallMethod(object.ptr(), "item", nullptr));
  PyErr_Clear();
  return item ? builtin_number(item.ptr()) : std::nullopt;
}

Tensor from_values(nb::handle values, const Options& options) {
  const Flattened flat(values);
  return without_gil([&] { return flat.to_tensor(options); });
}

void bind_values(nb::module_& module, nb::class_<TensorObject>& tensor) {
  tensor
      .def("item", only_element, nb::sig("def item(self) -> typing.Any"), "The only element. It waits for the device.")
      .def("tolist", as_lists, nb::sig("def tolist(self) -> typing.Any"), "The elements, as nested lists.")
      .def("_bytes", as_bytes);
  module.def("from_bytes", from_bytes)
      .def(
          "from_values",
          [](nb::handle values, std::optional<DType> dtype, const std::optional<Place>& device) {
            return from_values(values, {dtype, device_of(device)});
          },
          "values"_a.none(), "dtype"_a.none(), "device"_a.none());
}

}  // namespace ferry::python
