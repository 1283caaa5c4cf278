#pragma once

#include <ferry/export.h>

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string_view>

namespace FERRY_PUBLIC ferry {

/// Element types, in promotion order.
enum class DType : std::uint8_t { boolean, u8, i32, i64, f16, bf16, f32, f64 };

inline constexpr DType boolean = DType::boolean;
inline constexpr DType u8 = DType::u8;
inline constexpr DType i32 = DType::i32;
inline constexpr DType i64 = DType::i64;
inline constexpr DType f16 = DType::f16;
inline constexpr DType bf16 = DType::bf16;
inline constexpr DType f32 = DType::f32;
inline constexpr DType f64 = DType::f64;

constexpr bool is_floating(DType dtype) { return dtype >= f16; }

/// Bytes in one element.
constexpr std::size_t itemsize(DType dtype) {
  if (dtype == i64 || dtype == f64) return 8;
  if (dtype == i32 || dtype == f32) return 4;
  return is_floating(dtype) ? 2 : 1;
}

/// The dtype of a result computed from tensors of `a` and `b`.
constexpr DType promote_types(DType a, DType b) {
  if ((a == f16 && b == bf16) || (a == bf16 && b == f16)) return f32;
  return a < b ? b : a;
}

std::string_view to_string(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace ferry
