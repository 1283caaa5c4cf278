#pragma once

#include "kernels/ops/matmul.h"

namespace ferry::kernels::cuda {

/// Queues device/fused/few_rows_plain.cuh, if the matmul `has_few_rows`. Otherwise it returns false.
bool try_few_rows_matmul(CudaStream& stream, const Matmul& operands);

}  // namespace ferry::kernels::cuda
