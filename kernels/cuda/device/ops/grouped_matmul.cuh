// Grouped matmuls on Hopper's tensor cores (kernels/ops/grouped_matmul.h). A block makes one patch of one group's
// result:
//
// 1. It finds its patch from the groups' ends. The grid has room for the most patches that any ends can make.
// 2. TMA loads tiles of both operands into a ring of shared-memory stages, and two warpgroups multiply them with wgmma.
// 3. They pass the patch through shared memory, to write whole rows of it, and only those of their own group.
//
// A tile may reach into the next group's rows. Where those are terms of a sum, they are zeroed in shared memory.
#pragma once

#include "kernels/cuda/device/common/wgmma.cuh"
#include "kernels/cuda/device/params/grouped_matmul.cuh"

namespace ferry::device {

struct GroupedJob {
  int row, column;           // where the patch starts in the result, and in the operands
  int end_row;               // of those that it may write
  int first_term, end_term;  // of its sums
  int right_matrix;
  i64 out_offset;  // of its matrix

  /// Patch `number` of the result's rows from `first` up to `end`. Patches go down a band of rows before they go
  /// across, so that those which run together share their operands in the L2 cache.
  void place(int number, int first, int end, int across) {
    constexpr int kBand = 16;
    const int down = (end - first + GroupedPatch::kRows - 1) / GroupedPatch::kRows;
    const int top = number / (kBand * across) * kBand, height = min(kBand, down - top), within = number - top * across;
    row = first + (top + within % height) * GroupedPatch::kRows;
    column = within / height * GroupedPatch::kColumns;
    end_row = end;
  }
};

template <class T, Terms Left, Terms Right>
__forceinline__ void multiply_patch(const GroupedMatmulParams& p, const GroupedJob& job) {
  struct Stage {
    Tile tiles[GroupedPatch::kDown + GroupedPatch::kAcross];  // the left ones first
  };
  struct Shared {
    Stage stages[GroupedPatch::kStages];
    Ring<GroupedPatch::kStages, GroupedPatch::kThreads / 32> ring;
  };
  static_assert(sizeof(Shared) == GroupedPatch::kSharedBytes);
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int terms = job.end_term - job.first_term, steps = max((terms + kTileSide - 1) / kTileSide, 1);

  const auto fetch = [&](u32 step) {
    if (int(step) >= steps) return;
    Tile* tiles = shared.stages[step % GroupedPatch::kStages].tiles;
    Barrier& done = shared.ring.fill(step, sizeof(Stage));
    const int term = job.first_term + step * kTileSide;
#pragma unroll
    for (int i = 0; i < GroupedPatch::kDown + GroupedPatch::kAcross; ++i) {
      const bool is_left = i < GroupedPatch::kDown, along = (is_left ? Left : Right) == Terms::along;
      const int place = is_left ? job.row + i * kTileSide : job.column + (i - GroupedPatch::kDown) * kTileSide;
      copy_in(tiles[i], done, is_left ? p.left : p.right, along ? term : place, along ? place : term,
              is_left ? 0 : job.right_matrix);
    }
  };
  if (warp_in_block() == 0 && is_elected()) {
    shared.ring.init();
    publish_shared();
    for (u32 step = 0; step < GroupedPatch::kStages; ++step) fetch(step);
  }
  __syncthreads();

  const int half = group_in_block();
  Sums<GroupedPatch::kColumns> sums;
  const auto add_terms = [&]<Old Sum>(int step) {
    Tile* tiles = shared.stages[step % GroupedPatch::kStages].tiles;
    shared.ring.wait(step);
    if (const int own = terms - step * kTileSide; Left == Terms::down && own < kTileSide) {
      for (int piece = own * 8 + threadIdx.x; piece < kTileSide * 8; piece += GroupedPatch::kThreads) {
#pragma unroll
        for (int i = 0; i < GroupedPatch::kDown + GroupedPatch::kAcross; ++i)
          reinterpret_cast<uint4*>(tiles[i].bytes)[piece] = {};
      }
      publish_shared();
      __syncthreads();
    }
    wgmma_begin();
    multiply<T, Sum>(sums, Factor<Left>{tiles[half]}, Factor<Right>{tiles[GroupedPatch::kDown]});
    wgmma_commit();
  };
  add_terms.template operator()<Old::dropped>(0);
#pragma unroll 1
  for (int step = 1; step < steps; ++step) {
    add_terms.template operator()<Old::kept>(step);
    wgmma_wait<1>();
    shared.ring.release(step - 1, fetch);
  }
  wgmma_wait();
  sums.pin();
  __syncthreads();  // the other warpgroup may still be reading

  Tile* patch = shared.stages[half].tiles;
#pragma unroll
  for (int i = 0; i < GroupedPatch::kAcross; ++i)
    Fragment<T>::rounded(sums.at + i * Sums<kTileSide>::kCount).store(patch[i]);
  __syncwarp();
  const int lane = threadIdx.x % 32, column = job.column + lane * 8;
  T* out = static_cast<T*>(p.out.get()) + job.out_offset + column;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int in_tile = warp_in_block() % 4 * 16 + i, row = job.row + half * kTileSide + in_tile;
    const uint4 piece = *reinterpret_cast<const uint4*>(patch[lane / 8].piece(in_tile, lane % 8));
    if (row < job.end_row && column < p.columns)
      *reinterpret_cast<uint4*>(out + i64(row) * p.columns) = terms > 0 ? piece : uint4{};
  }
}

/// Each run of rows times its matrix. The rows after the last run are one more group, whose sums have no terms.
template <class T, Terms Right>
__global__ void __launch_bounds__(GroupedPatch::kThreads, 1)
    multiply_runs(const __grid_constant__ GroupedMatmulParams p) {
  const i64* ends = p.ends;
  const int lane = threadIdx.x % 32, across = (p.columns + GroupedPatch::kColumns - 1) / GroupedPatch::kColumns;
  // Each warp counts the patches of 32 groups at a time, until it passes the block's number.
  int number = blockIdx.x;
  for (int base = 0; base <= p.groups; base += 32) {
    const auto end_of = [&](int group) { return group < 0 ? 0 : group < p.groups ? int(ends[group]) : p.rows; };
    const int first = end_of(base + lane - 1), end = max(end_of(base + lane), first);
    const int patches = (end - first + GroupedPatch::kRows - 1) / GroupedPatch::kRows * across;
    int so_far = patches;
    for (int gap = 1; gap < 32; gap *= 2) {
      const int earlier = __shfl_up_sync(~0U, so_far, gap);
      if (lane >= gap) so_far += earlier;
    }
    const int owner = __ffs(__ballot_sync(~0U, number < so_far)) - 1;
    if (owner >= 0) {
      GroupedJob job{.end_term = base + owner < p.groups ? p.inner : 0, .right_matrix = base + owner};
      job.place(number - __shfl_sync(~0U, so_far - patches, owner), __shfl_sync(~0U, first, owner),
                __shfl_sync(~0U, end, owner), across);
      return multiply_patch<T, Terms::along, Right>(p, job);
    }
    number -= __shfl_sync(~0U, so_far, 31);
  }
}

/// Each run of the left rows, transposed, times that run of the right ones.
template <class T>
__global__ void __launch_bounds__(GroupedPatch::kThreads, 1)
    contract_runs(const __grid_constant__ GroupedMatmulParams p) {
  const i64* ends = p.ends;
  const int patches = gridDim.x / p.groups, group = blockIdx.x / patches, first = group > 0 ? int(ends[group - 1]) : 0;
  GroupedJob job{
      .first_term = first, .end_term = max(int(ends[group]), first), .out_offset = i64(group) * p.inner * p.columns};
  job.place(blockIdx.x % patches, 0, p.inner, (p.columns + GroupedPatch::kColumns - 1) / GroupedPatch::kColumns);
  multiply_patch<T, Terms::down, Terms::down>(p, job);
}

}  // namespace ferry::device
