// Matmuls of runs of consecutive rows, whose ends are on the device. Only a GPU with wgmma has them.
#pragma once

#include "kernels/runtime/backend.h"
#include "kernels/runtime/buffer.h"

namespace ferry::kernels {

/// With `b` as [groups, k, n], out[rows, n] is each run of a[rows, k] times its own matrix, and zeros after the last.
/// With `b` as [rows, n], out[groups, k, n] is each run of `a`, transposed, times that run of `b`.
/// All have one half dtype. `out` is dense and the others have any layout; 8 divides k and n; no size is zero.
struct GroupedMatmul {
  Buffer a, b, out;
  const int64_t* ends;  // [groups], each from 0 to the number of rows
};

void grouped_matmul(CudaStream& stream, const GroupedMatmul& operands);

}  // namespace ferry::kernels
