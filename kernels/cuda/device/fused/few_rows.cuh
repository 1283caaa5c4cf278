// A matmul of up to 16 rows, which is bound by reading its right operand, the weights. A *strip* is 8 to 32 columns of
// one weight matrix, and a *tile* is the strips whose results meet in the epilogue. Each block takes tiles in turn:
//
//   1. Every warp copies its share of a strip's terms through a ring of shared-memory stages of its own (cp.async).
//      The copies run ahead across strips and tiles, so memory is never left idle.
//   2. The block fills the rings before it waits for earlier kernels, unless those may write the weights.
//   3. It then stages the left operand in shared memory, if that is small. A job may compute it there, as for a norm.
//   4. Half types multiply on the tensor cores, and f32 by FMAs. A sum's terms may come in any order, so a lane takes
//      16 neighbouring bytes of both operands as its fragment.
//   5. The warps' sums are added in a fixed order, and a thread for each row and column runs the job's epilogue.
//
// A job gives the sizes, the addresses and the epilogue. few_rows_plain.cuh has the simplest.
#pragma once

#include "kernels/cuda/device/common/overlap.cuh"
#include "kernels/cuda/device/fused/few_rows_warp.cuh"

namespace ferry::device {

template <class Job>
class FewRowsBlock {
  using S = typename Job::S;
  using Ring = WeightRing<Job>;
  static constexpr int kRows = Job::kTile.rows, kWidth = Job::kTile.width, kGroups = Job::kTile.step_pieces() / 4;
  static constexpr int kRingPieces = Job::kTile.ring_pieces(), kSumPieces = Job::kTile.sum_pieces();
  static constexpr int kInPiece = 16 / sizeof(S), kLeftPitch = Job::kTile.left_pitch();
  static constexpr int kResults = (kRows * kWidth + kFewRowsThreads - 1) / kFewRowsThreads;  // of a thread, in a strip
  static constexpr bool kStaged = kLeftPitch > 0;
  static constexpr bool kLooksAhead = !kStaged && kHalf<S>;  // the left operand is loaded a step before its use
  using Sums = StripSums<S, kRows>;

 public:
  explicit FewRowsBlock(const Job& job) : job_(job), ring_(job, shared()) {}

  __forceinline__ void run() {
    let_next_kernel_start();
    if constexpr (Job::kConstantWeights) {
      job_.prefetch_constants();
      ring_.fill();
    }
    wait_for_earlier_kernels();
    if constexpr (!Job::kConstantWeights) ring_.fill();
    load_operands(blockIdx.x);
    if constexpr (kStaged) {
      job_.stage(reinterpret_cast<S*>(staged_left()), kLeftPitch * kInPiece);
      __syncthreads();
    }
    if constexpr (kLooksAhead) ahead_ = load_left(0);
#pragma unroll 1
    for (int tile = blockIdx.x; tile < job_.tiles(); tile += gridDim.x) run_tile(tile);
  }

 private:
  struct Left {
    Piece pieces[kGroups][Sums::kLeftRows];
  };

  static Piece* shared() {
    extern __shared__ Piece few_rows_memory[];
    return few_rows_memory;
  }
  static f32* sums_of_warp(int warp) { return reinterpret_cast<f32*>(shared() + kRingPieces) + warp * kRows * kWidth; }
  static Piece* staged_left() { return shared() + kRingPieces + kSumPieces; }

  __forceinline__ Left load_left(int step) const {
    Left left;
#pragma unroll
    for (int i = 0; i < kGroups * Sums::kLeftRows; ++i) {
      const int group = i / Sums::kLeftRows, row = Sums::left_row(i % Sums::kLeftRows);
      const int piece = Ring::first_term(step) / kInPiece + 4 * group + threadIdx.x % 4;
      const Piece* from = kStaged ? staged_left() + row * kLeftPitch : reinterpret_cast<const Piece*>(job_.left(row));
      Piece& to = left.pieces[group][i % Sums::kLeftRows] = {};
      if (row < job_.rows() && piece * kInPiece < job_.terms()) to = from[piece];
    }
    return left;
  }

  /// Leaves each warp's sums in shared memory.
  __forceinline__ void multiply_strip() {
    Sums sums[kWidth / 8];
#pragma unroll 1
    for (int step = 0; step < ring_.steps(); ++step) {
      Left left;
      if constexpr (kLooksAhead) {
        left = ahead_;
        ahead_ = load_left(step + 1 == ring_.steps() ? 0 : step + 1);
      }
      Ring::wait();
      if constexpr (!kLooksAhead) left = load_left(step);
#pragma unroll
      for (int i = 0; i < kGroups * kWidth / 8; ++i) {
        const int group = i / (kWidth / 8), eighth = i % (kWidth / 8);
        sums[eighth].add(left.pieces[group], ring_.piece(eighth, group));
      }
      ring_.advance();
    }
    __syncthreads();  // the last strip's sums may still be being read
#pragma unroll
    for (int eighth = 0; eighth < kWidth / 8; ++eighth)
      sums[eighth].store(sums_of_warp(threadIdx.x / 32) + 8 * eighth, kWidth);
    __syncthreads();
  }

  /// Calls `visit(i, place)` for this thread's results. Their places in a strip are numbered by rows.
  template <class Visit>
  __forceinline__ void for_each_result(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      const int place = threadIdx.x + i * kFewRowsThreads;
      if (place < job_.rows() * kWidth) visit(i, place);
    }
  }

  __forceinline__ void load_operands(int tile) {
    for_each_result([&](int i, int place) { operands_[i] = job_.load(tile, place / kWidth, place % kWidth); });
  }

  __forceinline__ void run_tile(int tile) {
    f32 totals[kResults][Job::kMostStrips];
#pragma unroll 1
    for (int strip = 0; strip < job_.strips(tile); ++strip) {
      multiply_strip();
      for_each_result([&](int i, int place) {
        f32 total = 0;
#pragma unroll
        for (int warp = 0; warp < kFewRowsWarps; ++warp) total += sums_of_warp(warp)[place];
          // An index that is not a constant would move the array out of the registers.
#pragma unroll
        for (int s = 0; s < Job::kMostStrips; ++s) totals[i][s] = s >= strip ? total : totals[i][s];
      });
    }
    for_each_result(
        [&](int i, int place) { job_.finish(tile, place / kWidth, place % kWidth, operands_[i], totals[i]); });
    load_operands(tile + gridDim.x);
  }

  const Job& job_;
  Ring ring_;
  Left ahead_;
  typename Job::Operands operands_[kResults];
};

}  // namespace ferry::device
