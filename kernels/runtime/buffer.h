// How kernels see a tensor: an address and a layout.
#pragma once

#include <ferry/dtype.h>
#include <ferry/shape.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace ferry::kernels {

using std::int64_t;

inline int64_t numel(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

inline Strides row_major(const Shape& shape) {
  Strides strides = shape;
  int64_t stride = 1;
  for (std::size_t d = shape.size(); d-- > 0;) {
    strides[d] = stride;
    if (shape[d] > 1) stride *= shape[d];
  }
  return strides;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// The dtype that elements of `dtype` are computed in: f32, f64 or i64.
constexpr DType wide(DType dtype) { return ferry::detail::traits_of(dtype).compute; }

constexpr bool is_float8(DType dtype) { return dtype == DType::f8_e4m3 || dtype == DType::f8_e5m2; }

/// Every dtype, in the order of their numbers.
constexpr std::array<DType, ferry::detail::kDTypeCount> all_dtypes() {
  std::array<DType, ferry::detail::kDTypeCount> all{};
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<DType>(i);
  return all;
}

struct Buffer {
  void* data = nullptr;  // the element at index [0, 0, ...]
  DType dtype = f32;
  Shape shape = {};
  Strides strides = {};

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  /// The address `offset` elements on.
  void* at(int64_t offset) const { return as<std::byte>() + offset * static_cast<int64_t>(itemsize(dtype)); }

  /// `length` entries of `dim`, from `start`, `step` apart. A negative step walks backwards.
  Buffer slice(std::size_t dim, int64_t start, int64_t length, int64_t step = 1) const {
    Buffer part = *this;
    if (numel(shape) > 0 && length > 0) part.data = at(start * strides[dim]);
    part.shape[dim] = length;
    part.strides[dim] *= step;
    return part;
  }
};

inline Buffer dense_buffer(void* data, DType dtype, const Shape& shape) {
  return {data, dtype, shape, row_major(shape)};
}

}  // namespace ferry::kernels
