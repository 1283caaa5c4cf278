#pragma once

#include <ferry/export.h>

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string_view>

namespace FERRY_PUBLIC ferry {

/// Element types. The C API has the same numbers, so a new one goes at the end; their order means nothing.
/// The last two are PyTorch's float8_e4m3fn and float8_e5m2.
enum class DType : std::uint8_t { boolean, u8, i32, i64, f16, bf16, f32, f64, i8, i16, u16, u32, f8_e4m3, f8_e5m2 };

// The others are spelled in full, as in `DType::u32`, because many programs have types of those names.
inline constexpr DType boolean = DType::boolean;
inline constexpr DType u8 = DType::u8;
inline constexpr DType i32 = DType::i32;
inline constexpr DType i64 = DType::i64;
inline constexpr DType f16 = DType::f16;
inline constexpr DType bf16 = DType::bf16;
inline constexpr DType f32 = DType::f32;
inline constexpr DType f64 = DType::f64;

namespace detail {

/// In promotion order: a result takes the higher kind of its operands.
enum class DTypeKind : std::uint8_t { boolean, integer, floating };

struct DTypeTraits {
  const char* name;
  DTypeKind kind;
  bool is_signed;
  std::uint8_t bytes;
  int digits, max_exponent;  // it has `digits` significant bits, and its values lie below 2^max_exponent
  DType compute;             // what kernels widen it to
  const char *safetensors, *npy;
  int dlpack, idx;  // a format that lacks the dtype has "" or -1

  /// Whether every value of `other` is one of ours.
  constexpr bool holds(const DTypeTraits& other) const {
    return digits >= other.digits && max_exponent >= other.max_exponent && (is_signed || !other.is_signed);
  }
};

/// All that ferry knows of each dtype, in the order of DType. Its C++ type is in kernels/cpu/runtime/types.h.
// clang-format off
[[gnu::visibility("hidden")]] inline constexpr DTypeTraits kDTypeTraits[] = {
  // name     kind                 signed bytes digits exponent compute safetensors npy DLPack IDX
  {"bool",    DTypeKind::boolean,  false, 1,    1,     1,       i64,    "BOOL",     "b1", 6,   -1},
  {"u8",      DTypeKind::integer,  false, 1,    8,     8,       i64,    "U8",       "u1", 1,   0x08},
  {"i32",     DTypeKind::integer,  true,  4,    31,    31,      i64,    "I32",      "i4", 0,   0x0C},
  {"i64",     DTypeKind::integer,  true,  8,    63,    63,      i64,    "I64",      "i8", 0,   -1},
  {"f16",     DTypeKind::floating, true,  2,    11,    16,      f32,    "F16",      "f2", 2,   -1},
  {"bf16",    DTypeKind::floating, true,  2,    8,     128,     f32,    "BF16",     "",   4,   -1},
  {"f32",     DTypeKind::floating, true,  4,    24,    128,     f32,    "F32",      "f4", 2,   0x0D},
  {"f64",     DTypeKind::floating, true,  8,    53,    1024,    f64,    "F64",      "f8", 2,   0x0E},
  {"i8",      DTypeKind::integer,  true,  1,    7,     7,       i64,    "I8",       "i1", 0,   0x09},
  {"i16",     DTypeKind::integer,  true,  2,    15,    15,      i64,    "I16",      "i2", 0,   0x0B},
  {"u16",     DTypeKind::integer,  false, 2,    16,    16,      i64,    "U16",      "u2", 1,   -1},
  {"u32",     DTypeKind::integer,  false, 4,    32,    32,      i64,    "U32",      "u4", 1,   -1},
  {"f8_e4m3", DTypeKind::floating, true,  1,    4,     9,       f32,    "F8_E4M3",  "",   10,  -1},
  {"f8_e5m2", DTypeKind::floating, true,  1,    3,     16,      f32,    "F8_E5M2",  "",   12,  -1},
};
// clang-format on

inline constexpr int kDTypeCount = sizeof kDTypeTraits / sizeof(DTypeTraits);

constexpr const DTypeTraits& traits_of(DType dtype) { return kDTypeTraits[static_cast<int>(dtype)]; }

/// A column of the table in one constant, at two bits a row, so that what every op asks costs no memory access.
template <class Column>
constexpr std::uint64_t packed_column(Column column) {
  std::uint64_t bits = 0;
  for (int i = 0; i < kDTypeCount; ++i) bits |= static_cast<std::uint64_t>(column(kDTypeTraits[i])) << 2 * i;
  return bits;
}

inline constexpr std::uint64_t kFloatingBits =
    packed_column([](const DTypeTraits& row) { return row.kind == DTypeKind::floating; });
inline constexpr std::uint64_t kLog2BytesBits =
    packed_column([](const DTypeTraits& row) { return __builtin_ctz(row.bytes); });

}  // namespace detail

constexpr bool is_floating(DType dtype) { return (detail::kFloatingBits >> 2 * static_cast<int>(dtype) & 1U) != 0; }

/// Bytes in one element.
constexpr std::size_t itemsize(DType dtype) {
  return std::size_t{1} << (detail::kLog2BytesBits >> 2 * static_cast<int>(dtype) & 3U);
}

/// The dtype of a result computed from tensors of `a` and `b`. Floating wins over integer, and integer over boolean.
/// Within a kind it is the smallest dtype that holds both.
constexpr DType promote_types(DType a, DType b) {
  if (a == b) return a;
  const detail::DTypeTraits &first = detail::traits_of(a), &second = detail::traits_of(b);
  if (first.kind != second.kind) return first.kind > second.kind ? a : b;
  if (first.holds(second)) return a;
  if (second.holds(first)) return b;
  DType smallest = first.compute;
  for (int i = 0; i < detail::kDTypeCount; ++i) {
    const detail::DTypeTraits& row = detail::kDTypeTraits[i];
    if (row.kind == first.kind && row.holds(first) && row.holds(second) && row.bytes < itemsize(smallest)) {
      smallest = static_cast<DType>(i);
    }
  }
  return smallest;
}

std::string_view to_string(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace ferry
