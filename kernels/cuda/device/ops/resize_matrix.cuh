// Copies a dense matrix of a half type into one of another size, cutting it or padding it with zeros.
#pragma once

#include "kernels/cuda/device/common/common.cuh"
#include "kernels/cuda/device/params/convolution.cuh"

namespace ferry::device {

/// A thread writes 16 bytes, wherever rows end. Its neighbours' loads share cache lines with its own.
__global__ void resize_matrix(const __grid_constant__ ResizeMatrixParams p) {
  constexpr int kPack = 8;
  const u16* __restrict__ from = p.from;
  u16* __restrict__ to = p.to;
  const u32 first = (blockIdx.x * blockDim.x + threadIdx.x) * kPack, count = p.to_rows * p.to_columns;
  u32 row = first / p.to_columns, column = first % p.to_columns;
  Pack<u16, kPack> pack;
#pragma unroll
  for (u16& element : pack.at) {
    element = row < p.from_rows && column < p.from_columns ? from[row * p.from_columns + column] : 0;
    if (++column == p.to_columns) column = 0, ++row;
  }
  if (first + kPack <= count) return void(*reinterpret_cast<Pack<u16, kPack>*>(to + first) = pack);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (first + i < count) to[first + i] = pack.at[i];
  }
}

}  // namespace ferry::device
