// What add_rows.cuh needs first: the stable order of some thousand ids, and a table of zeros.
//
// An id's place is the count of those that come before it. That is quadratic, but it is one pass, and it
// hides behind the zeros, which the kernel's other blocks write and which leave the SMs idle. A warp ranks 8 ids, and
// its lanes share all the others.
#pragma once

#include "kernels/cuda/device/common/common.cuh"
#include "kernels/cuda/device/params/order_rows.cuh"

namespace ferry::device {

__forceinline__ void rank_ids(const OrderRowsParams& p) {
  const i64* __restrict__ index = p.index;
  i64* __restrict__ order = p.order;
  // No two keys are equal. Bad ids come last, and add_rows reports them.
  const auto key_at = [&](u32 row) { return u32(minimum<u64>(index[row], p.size)) * p.rows + row; };
  const u32 first = (blockIdx.x * kOrderThreads + threadIdx.x) / 32 * kRankedByWarp, lane = threadIdx.x % 32;
  u32 keys[kRankedByWarp];
  i32 before[kRankedByWarp] = {};
#pragma unroll
  for (int i = 0; i < kRankedByWarp; ++i) keys[i] = key_at(minimum(first + i, p.rows - 1));
  // Beside the zeros a load takes microseconds, so the block fetches many at once.
  constexpr u32 kStaged = 16 * kOrderThreads;
  __shared__ u32 others[kStaged];
  for (u32 start = 0; start < p.rows; start += kStaged) {
#pragma unroll
    for (u32 at = 0; at < kStaged; at += kOrderThreads) {
      const u32 row = start + at + threadIdx.x, key = key_at(minimum(row, p.rows - 1));
      others[at + threadIdx.x] = row < p.rows ? key : ~0U;
    }
    __syncthreads();
#pragma unroll 4
    for (u32 at = lane; at < minimum(p.rows - start, kStaged); at += 32) {
#pragma unroll
      for (int i = 0; i < kRankedByWarp; ++i) before[i] += others[at] < keys[i];
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kRankedByWarp; ++i) {
    for (int gap = 16; gap > 0; gap /= 2) before[i] += __shfl_xor_sync(~0U, before[i], gap);
    if (lane == 0 && first + i < p.rows) order[before[i]] = first + i;
  }
}

__global__ void __launch_bounds__(kOrderThreads) order_rows(const __grid_constant__ OrderRowsParams p) {
  if (blockIdx.x < p.ranking_blocks) return rank_ids(p);
  uint4* cleared = p.cleared;
#pragma unroll
  for (int i = 0; i < kClearedByThread; ++i) {
    const i64 pack = (i64(blockIdx.x - p.ranking_blocks) * kClearedByThread + i) * kOrderThreads + threadIdx.x;
    if (pack < p.cleared_packs) cleared[pack] = {};
  }
}

}  // namespace ferry::device
