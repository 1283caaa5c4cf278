// The primitive under `grouped_mm`, which checks its arguments.
#pragma once

#include <ferry/tensor.h>

namespace ferry {

/// Each run of rows of `a` times its matrix of `b`, and zeros after the last. The i64 `ends` are from 0 to the number
/// of rows. Both operands have one floating dtype.
Tensor grouped_matmul(const Tensor& a, const Tensor& b, const Tensor& ends);

}  // namespace ferry
