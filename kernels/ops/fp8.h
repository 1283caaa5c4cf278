// Matrices in FP8. The values of one are its E4M3 elements times its scale, an f32 power of two in device memory.
#pragma once

#include <span>

#include "kernels/ops/matmul.h"

namespace ferry::kernels {

/// Writes `x` / `scale` into each of `targets`: one or two dense E4M3 matrices, which lie by rows or by columns.
struct Quantization {
  Buffer x, scale;
  std::span<const Buffer> targets;
};

/// Takes any layout on any device, and is all that a CPU has.
void quantize_by_map(Stream& stream, const Quantization& job);

inline void quantize(CpuStream& stream, const Quantization& job) { quantize_by_map(stream, job); }
void quantize(CudaStream& stream, const Quantization& job);

struct Fp8Scaling {
  const void *of_a = nullptr, *of_b = nullptr;

  /// Whether a GPU may keep each sum in its tensor cores, which hold fewer bits than f32, until the end.
  bool fast_accumulation = false;
};

/// Whether both operands lie along the contracted dim, and all sizes and addresses are multiples of 16.
bool suits_fp8_tensor_cores(const Matmul& operands);

/// Multiplies copies of the operands in the result's dtype, which hold their values exactly.
void emulate_scaled_matmul(Stream& stream, const Matmul& operands, const Fp8Scaling& scaling);

/// `matmul` of one pair of FP8 matrices. The result and the bias are both bf16 or both f32.
inline void scaled_matmul(CpuStream& stream, const Matmul& operands, const Fp8Scaling& scaling) {
  emulate_scaled_matmul(stream, operands, scaling);
}
void scaled_matmul(CudaStream& stream, const Matmul& operands, const Fp8Scaling& scaling);

}  // namespace ferry::kernels
