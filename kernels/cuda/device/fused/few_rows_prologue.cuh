// How a block of few_rows.cuh makes its left operand. Every block makes all of it, since that is quicker than to wait
// for a kernel that makes it once.
#pragma once

#include "kernels/cuda/device/fused/few_rows.cuh"

namespace ferry::device {

/// Copies the left operand to shared memory.
template <class Job, class S>
__forceinline__ void stage_left(const Job& job, S* to, int pitch) {
  constexpr int kPieces = Job::kTile.left_pieces, kAll = Job::kTile.rows * kPieces;
  Piece pieces[(kAll + kFewRowsThreads - 1) / kFewRowsThreads];
#pragma unroll
  for (int i = 0; i * kFewRowsThreads < kAll; ++i) {
    const int at = ::min(int(threadIdx.x) + i * kFewRowsThreads, kAll - 1);
    pieces[i] = reinterpret_cast<const Piece*>(job.left(at / kPieces))[at % kPieces];
  }
#pragma unroll
  for (int i = 0; i * kFewRowsThreads < kAll; ++i) {
    const int at = threadIdx.x + i * kFewRowsThreads;
    if (at < kAll) reinterpret_cast<Piece*>(to + at / kPieces * pitch)[at % kPieces] = pieces[i];
  }
}

/// A thread's elements of one row, as packs of 8 that lie `Lanes` packs apart. `Lanes` is a multiple of 32.
template <int Rows, int Columns, int Lanes>
struct RowShare {
  static constexpr int kPacks = (Columns / 8 + Lanes - 1) / Lanes, kCount = 8 * kPacks;

  // Threads beyond an edge load the last row or pack again, and store nothing.
  static bool has_row() { return threadIdx.x / Lanes < Rows; }
  static bool has_pack(int n) { return Columns % (8 * Lanes) == 0 || threadIdx.x % Lanes + n * Lanes < Columns / 8; }
  static u32 row() { return Rows == 1 ? 0 : has_row() ? threadIdx.x / Lanes : Rows - 1; }
  static int column(int n) { return has_pack(n) ? 8 * (threadIdx.x % Lanes + n * Lanes) : Columns - 8; }

  template <class S>
  __forceinline__ static void read(const S* row, f32* values) {
#pragma unroll
    for (int n = 0; n < kPacks; ++n) load<8>(row + column(n), values + 8 * n);
  }

  template <class S>
  __forceinline__ static void write(S* row, const f32* values) {
#pragma unroll
    for (int n = 0; n < kPacks; ++n) {
      if (has_row() && has_pack(n)) store<8>(row + column(n), values + 8 * n);
    }
  }

  template <class S>
  __forceinline__ static void write(S* place, f32 of_row) {
    if (has_row() && threadIdx.x % Lanes == 0) *place = convert<S>(of_row);
  }

  /// Each reduction has a `Number` of its own, and so its own shared memory.
  template <ReduceOp F, int Number>
  __forceinline__ static f32 reduce(const f32* values) {
    constexpr int kWarps = Lanes / 32;
    f32 total = reduce_identity<F, f32>();
#pragma unroll
    for (int i = 0; i < kCount; ++i) total = has_pack(i / 8) ? reduce_pair<F>(total, values[i]) : total;
    total = reduce_in_warp(F, total, 32);
    if constexpr (kWarps > 1) {
      __shared__ f32 of_warp[kFewRowsWarps];
      if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
      __syncthreads();
      total = reduce_identity<F, f32>();
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp)
        total = reduce_pair<F>(total, of_warp[threadIdx.x / Lanes * kWarps + warp]);
    }
    return total;
  }
};

}  // namespace ferry::device
