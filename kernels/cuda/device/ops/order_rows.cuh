// What add_rows.cuh needs first: the stable order of some thousand ids, and which rows of the table they name.
//
// An id's place is the count of those that come before it. That is quadratic, but it is one pass. A warp ranks 8 ids,
// and its lanes share all the others. That leaves the memory idle, so further blocks start to fill the table with
// zeros.
#pragma once

#include "kernels/cuda/device/common/common.cuh"
#include "kernels/cuda/device/params/index.cuh"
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
  constexpr u32 kStaged = 16 * kOrderThreads;  // the block fetches many at once, and so waits for few loads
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

/// Each block has a range of the table's rows, and looks through all ids.
__forceinline__ void mark_named_rows(const OrderRowsParams& p) {
  const i64* __restrict__ index = p.index;
  bool* __restrict__ is_named = p.is_named;
  __shared__ bool marks[kMarkedByBlock];
  const u32 start = (blockIdx.x - p.ranking_blocks) * kMarkedByBlock;
  for (u32 at = threadIdx.x; at < kMarkedByBlock; at += kOrderThreads) marks[at] = false;
  __syncthreads();
#pragma unroll 16
  for (u32 row = threadIdx.x; row < p.rows; row += kOrderThreads) {
    if (const u64 at = u64(index[row]) - p.first - start; at < kMarkedByBlock) marks[at] = true;
  }
  __syncthreads();
  for (u32 at = threadIdx.x; at < minimum<u32>(p.held - start, kMarkedByBlock); at += kOrderThreads)
    is_named[start + at] = marks[at];
}

__global__ void __launch_bounds__(kOrderThreads) order_rows(const __grid_constant__ OrderRowsParams p) {
  if (blockIdx.x < p.ranking_blocks) return rank_ids(p);
  if (blockIdx.x < p.ranking_blocks + p.marking_blocks) return mark_named_rows(p);
  uint4* packs = p.table;
  const u32 first = (blockIdx.x - p.ranking_blocks - p.marking_blocks) * kClearedByThread * kOrderThreads + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kClearedByThread; ++i) {
    if (first + i * kOrderThreads < p.cleared_packs) packs[first + i * kOrderThreads] = {};
  }
}

}  // namespace ferry::device
