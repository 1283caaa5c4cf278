// cuBLASLt's quick kernels for half types need rows that start on 16 bytes, which a vocabulary of 50,257 does not give.
#pragma once

#include "kernels/ops/matmul.h"

namespace ferry::kernels::cuda {

/// Multiplies copies whose rows are padded with zeros, if the operands' rows are not aligned and the copies pay.
bool try_padded_matmul(CudaStream& stream, const Matmul& operands);

}  // namespace ferry::kernels::cuda
