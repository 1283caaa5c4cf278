// The parameters of device/ops/quantize.cuh.
#pragma once

#include "kernels/cuda/device/params/pointer.cuh"

namespace ferry::device {

/// The side of the square that a thread takes, and of that of a block.
inline constexpr int kQuantizedPatch = 8, kQuantizedTile = 128;

struct QuantizeParams {
  InPointer from;
  Pointer<const f32> scale;
  OutPointer by_rows, by_columns;  // dense; either may be null
  i64 rows, columns, row_stride;   // multiples of kQuantizedPatch
};

}  // namespace ferry::device
