// A tensor's operators, and its subscripts.
#include <ferry/bitwise.h>
#include <ferry/indexing.h>
#include <ferry/ops.h>

#include "python/bindings/bindings.h"

namespace ferry::python {
namespace {

using indexing::TensorIndex;

/// An integer of any size, clipped as Python clips the bounds of a slice.
int64_t clipped(nb::handle number) {
  const Py_ssize_t value = PyNumber_AsSsize_t(number.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

TensorIndex index_from(nb::handle index, const Device& device) {
  if (index.is_none()) return indexing::None;
  if (index.is(nb::ellipsis())) return indexing::Ellipsis;
  if (const Tensor* tensor = tensor_in(index)) return *tensor;
  if (nb::isinstance<nb::slice>(index)) {
    const auto bound = [&](const char* name) {
      const nb::object given = index.attr(name);
      return given.is_none() ? std::nullopt : std::optional(clipped(given));
    };
    return indexing::Slice(bound("start"), bound("stop"), bound("step"));
  }
  if (const std::optional<Scalar> number = number_in(index)) {
    return number->dtype() == boolean ? TensorIndex(number->whole() != 0) : TensorIndex(clipped(index));
  }
  const Tensor listed = from_values(index, {.device = device});
  return listed.numel() > 0 ? listed : without_gil([&] { return listed.to(i64); });
}

std::vector<TensorIndex> indices_from(nb::handle subscript, const Device& device) {
  if (!nb::isinstance<nb::tuple>(subscript)) return {index_from(subscript, device)};
  std::vector<TensorIndex> indices;
  for (const nb::handle index : subscript) indices.push_back(index_from(index, device));
  return indices;
}

void bind_subscripts(nb::class_<TensorObject>& tensor) {
  tensor
      .def(
          "__getitem__",
          [](const Tensor& self, nb::handle subscript) {
            const std::vector<TensorIndex> indices = indices_from(subscript, self.device());
            return without_gil([&] { return self.index(indices); });
          },
          "subscript"_a.none())
      .def(
          "__setitem__",
          [](const Tensor& self, nb::handle subscript, const TensorOrNumber& values) {
            const std::vector<TensorIndex> indices = indices_from(subscript, self.device());
            without_gil([&] { self.index_put_(indices, values); });
          },
          "subscript"_a.none(), "values"_a);
}

}  // namespace

void bind_operators(nb::class_<TensorObject>& tensor) {
  using Binary = Tensor (*)(const Operand&, const Operand&);
  const auto binary = [&](const std::string& name, Binary op, bool reflected = false) {
    tensor.def(((reflected ? "__r" : "__") + name + "__").c_str(),
               [op, reflected](const Tensor& self, const TensorOrNumber& other) {
                 return reflected ? op(other, self) : op(self, other);
               },
               nb::is_operator(), kNoGil);
  };
  using Operators = std::initializer_list<std::pair<const char*, Binary>>;
  for (const auto& [name, op] : Operators{{"eq", eq}, {"ne", ne}, {"lt", lt}, {"le", le}, {"gt", gt}, {"ge", ge}}) {
    binary(name, op);
  }
  for (const auto& [name, op] : Operators{{"add", add},
                                          {"sub", sub},
                                          {"mul", mul},
                                          {"truediv", div},
                                          {"floordiv", floor_divide},
                                          {"mod", remainder},
                                          {"pow", pow},
                                          {"and", bitwise_and},
                                          {"or", bitwise_or},
                                          {"xor", bitwise_xor},
                                          {"lshift", bitwise_left_shift},
                                          {"rshift", bitwise_right_shift}}) {
    binary(name, op);
    binary(name, op, /*reflected=*/true);
  }

  using InPlace = const Tensor& (Tensor::*)(const detail::Assigned&) const;
  using Assignments = std::initializer_list<std::pair<const char*, InPlace>>;
  for (const auto& [name, op] : Assignments{{"__iadd__", &Tensor::operator+=}, {"__isub__", &Tensor::operator-=},
                                            {"__imul__", &Tensor::operator*=}, {"__itruediv__", &Tensor::operator/=}}) {
    tensor.def(
        name, [op = op](const Tensor& self, const TensorOrNumber& other) { return (self.*op)(Operand(other)); },
        nb::is_operator(), kNoGil);
  }

  tensor.def("__matmul__", matmul, nb::is_operator(), kNoGil)
      .def("__neg__", neg, kNoGil)
      .def("__abs__", static_cast<Tensor (*)(const Tensor&)>(abs), kNoGil)
      .def(
          "__invert__", [](const Tensor& self) { return ~self; }, kNoGil);
  bind_subscripts(tensor);
}

}  // namespace ferry::python
