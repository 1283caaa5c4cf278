// Orders each row of a dense [rows, columns] buffer of any dtype. Equal values keep their order; NaN is the largest.
#pragma once

#include "kernels/runtime/backend.h"
#include "kernels/runtime/buffer.h"

namespace ferry::kernels {

struct Sorting {
  Buffer values;
  int64_t* indices;  // [rows, kept]: the columns of the values that come first
  int64_t kept;      // from 1 to the number of columns
  bool descending;
};

void argsort(CpuStream& stream, const Sorting& sorting);
void argsort(CudaStream& stream, const Sorting& sorting);

/// The values alone, rising, which moves half as much. A zero may lose its sign, and a NaN its payload.
void sort_values(CpuStream& stream, const Buffer& values, void* sorted);
void sort_values(CudaStream& stream, const Buffer& values, void* sorted);

}  // namespace ferry::kernels
