// Rounds a matrix to E4M3, and writes it both by rows and by columns, since FP8 tensor cores take only operands that
// lie along the contracted dim. A thread:
//
//   1. loads a patch of 8 x 8 elements, divides them by the scale, and converts them in pairs;
//   2. stores the patch's rows;
//   3. transposes its bytes in registers, and stores its columns.
//
// A warp's patches lie 8 across and 4 down. So every access fills whole sectors of 32 bytes, with no shared memory.
#pragma once

#include "kernels/cuda/device/common/common.cuh"
#include "kernels/cuda/device/params/quantize.cuh"

namespace ferry::device {

/// The first is in the lowest byte. It needs sm_89.
inline u32 four_as_e4m3(const f32* values, f32 factor) {
  u16 halves[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(halves[i])
        : "f"(values[2 * i + 1] * factor), "f"(values[2 * i] * factor));
  }
  return halves[0] | u32(halves[1]) << 16;
}

/// Byte `at` of each of four words.
inline u32 byte_of_each(u32 a, u32 b, u32 c, u32 d, int at) {
  const u32 interleave = at < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, interleave), __byte_perm(c, d, interleave), at % 2 == 0 ? 0x5410 : 0x7632);
}

template <class From>
__global__ void __launch_bounds__(256) quantize(const __grid_constant__ QuantizeParams p) {
  constexpr int kSide = kQuantizedPatch;
  using Line = Pack<u32, 2>;
  const u32 tiles_across = u32((p.columns + kQuantizedTile - 1) / kQuantizedTile);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const i64 row = i64(blockIdx.x / tiles_across) * kQuantizedTile + (warp / 2 * 4 + lane / 8) * kSide;
  const i64 column = i64(blockIdx.x % tiles_across) * kQuantizedTile + (warp % 2 * 8 + lane % 8) * kSide;
  if (row >= p.rows || column >= p.columns) return;

  const From* __restrict__ from = p.from;
  f32 values[kSide][kSide];
#pragma unroll
  for (int r = 0; r < kSide; ++r) load<kSide>(from + (row + r) * p.row_stride + column, values[r]);
  const f32 factor = 1 / *p.scale.get();
  Line rows[kSide];
#pragma unroll
  for (int r = 0; r < kSide; ++r) rows[r] = {{four_as_e4m3(values[r], factor), four_as_e4m3(values[r] + 4, factor)}};

  if (u8* to = p.by_rows) {
#pragma unroll
    for (int r = 0; r < kSide; ++r) *reinterpret_cast<Line*>(to + (row + r) * p.columns + column) = rows[r];
  }
  if (u8* to = p.by_columns) {
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      const auto four_from = [&](const Line* top) {
        return byte_of_each(top[0].at[c / 4], top[1].at[c / 4], top[2].at[c / 4], top[3].at[c / 4], c % 4);
      };
      *reinterpret_cast<Line*>(to + (column + c) * p.rows + row) = {{four_from(rows), four_from(rows + 4)}};
    }
  }
}

}  // namespace ferry::device
