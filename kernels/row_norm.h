// Layer norm and RMS norm of each row of a dense buffer, on a GPU. No dtype is f64.
#pragma once

#include "kernels/softmax.h"

namespace ferry::kernels {

/// A row stays in the registers of one block.
inline constexpr int64_t kLongestNormRow = 8192;

struct RowNorm {
  Rows x;
  DType result_dtype;
  Buffer weight;  // dense, one for each column; without data if there is none
  float* mean;    // one for each row: written forward, and read backward
  float* rstd;
  bool centred;  // if not, the mean is zero
};

void row_norm(CudaStream& stream, const RowNorm& norm, const Buffer& bias, double eps, void* result);

struct RowNormGradients {
  void* x;
  float *weight, *bias;  // both null if neither is wanted
};

/// `gradient` is dense and has the result's dtype. The sums over rows repeat to the bit.
void row_norm_backward(CudaStream& stream, const RowNorm& norm, const void* gradient, const RowNormGradients& out);

}  // namespace ferry::kernels
