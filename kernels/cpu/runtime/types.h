// From a dtype known at run time to a C++ type.
#pragma once

#include <ferry/dtype.h>

#include <tuple>
#include <utility>

#include "kernels/ir/scalar.h"
#include "kernels/runtime/buffer.h"

namespace ferry::kernels::cpu {

/// The element type of each dtype, in the order of DType. On a GPU it is found by the dtype's name.
using ElementTypes =
    std::tuple<bool, scalar::u8, scalar::i32, scalar::i64, scalar::f16, scalar::bf16, scalar::f32, scalar::f64,
               scalar::i8, scalar::i16, scalar::u16, scalar::u32, scalar::f8_e4m3, scalar::f8_e5m2>;
static_assert(std::tuple_size_v<ElementTypes> == ferry::detail::kDTypeCount);

/// Calls `body` with a value of the element type of `dtype`. It is compiled only for the dtypes that `Wanted` accepts.
template <bool (*Wanted)(DType), int Row = 0, class Body>
[[gnu::always_inline]] inline void with_element_among(DType dtype, const Body& body) {
  if constexpr (Row < ferry::detail::kDTypeCount) {
    using Element = std::tuple_element_t<Row, ElementTypes>;
    static_assert(sizeof(Element) == itemsize(DType{Row}));
    if constexpr (Wanted(DType{Row})) {
      if (dtype == DType{Row}) return body(Element{});
    }
    with_element_among<Wanted, Row + 1>(dtype, body);
  }
}

constexpr bool is_any_dtype(DType /*dtype*/) { return true; }

/// A dtype that is stored as `dtype` is. Integers wrap, so those of one size differ only when they are read.
constexpr DType storage_of(DType dtype) {
  using ferry::detail::traits_of;
  if (traits_of(dtype).kind != ferry::detail::DTypeKind::integer) return dtype;
  return itemsize(dtype) == 1 ? u8 : itemsize(dtype) == 2 ? DType::i16 : itemsize(dtype) == 4 ? i32 : i64;
}

constexpr bool is_storage(DType dtype) { return storage_of(dtype) == dtype; }

template <class Body>
void with_element(DType dtype, const Body& body) {
  with_element_among<is_any_dtype>(dtype, body);
}

constexpr bool is_floating_above_8_bits(DType dtype) { return is_floating(dtype) && !is_float8(dtype); }

/// For the kernels of softmax, attention and the like, which are never given 8-bit floats.
template <class Body>
void with_floating(DType dtype, const Body& body) {
  with_element_among<is_floating_above_8_bits>(dtype, body);
}

/// For a body that only moves, adds or writes elements: signed and unsigned integers then share its code.
template <class Body>
void with_storage(DType dtype, const Body& body) {
  with_element_among<is_storage>(storage_of(dtype), body);
}

/// For f32, f64 or i64, the dtypes that kernels compute in.
template <class Body>
decltype(auto) with_wide(DType dtype, Body&& body) {
  if (dtype == f32) return body(scalar::f32{});
  if (dtype == f64) return body(scalar::f64{});
  return body(scalar::i64{});
}

}  // namespace ferry::kernels::cpu
