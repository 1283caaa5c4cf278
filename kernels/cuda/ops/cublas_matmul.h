#pragma once

#include "kernels/ops/fp8.h"
#include "kernels/ops/matmul.h"

namespace ferry::kernels::cuda {

/// By cuBLASLt. The bias has the dtype of the result.
void cublas_matmul(CudaStream& stream, const Matmul& operands, const Fp8Scaling& scaling = {});

}  // namespace ferry::kernels::cuda
