// A warp's part in few_rows.cuh: its stream of weights, and its sums.
#pragma once

#include "kernels/cuda/device/common/common.cuh"
#include "kernels/cuda/device/params/few_rows.cuh"

namespace ferry::device {

using Piece = Pack<u32, 4>;

/// A column of a weight matrix.
template <class S>
struct Column {
  const S* first;
  i64 term_stride;
};

/// A warp's sums of `Rows` rows by 8 columns. Lane 4g + t brings the t-th of four pieces of column g.
template <class S, int Rows>
struct StripSums {
  static constexpr int kLeftRows = (Rows + 7) / 8;  // that a lane brings
  static int left_row(int i) { return threadIdx.x % 32 / 4 + 8 * i; }

  __forceinline__ void add(const Piece (&left)[kLeftRows], const Piece& right) {
#define FERRY_MMA(type)                                                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                                  \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "                                                   \
      "{%0, %1, %2, %3};"                                                                                     \
      : "+f"(at[0]), "+f"(at[1]), "+f"(at[2]), "+f"(at[3])                                                    \
      : "r"(left[0].at[i]), "r"(lower.at[i]), "r"(left[0].at[i + 1]), "r"(lower.at[i + 1]), "r"(right.at[i]), \
        "r"(right.at[i + 1]))
    const Piece lower = kLeftRows > 1 ? left[kLeftRows - 1] : Piece{};
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      if constexpr (kSame<S, bf16>) {
        FERRY_MMA("bf16");
      } else {
        FERRY_MMA("f16");
      }
    }
#undef FERRY_MMA
  }

  __forceinline__ void store(f32* to, int row_stride) const {
#pragma unroll
    for (int i = 0; i < kLeftRows; ++i) {
      if (left_row(i) < Rows) device::store<2>(to + left_row(i) * row_stride + threadIdx.x % 4 * 2, at + 2 * i);
    }
  }

  f32 at[4] = {};
};

template <int Rows>
struct StripSums<f32, Rows> {
  static constexpr int kLeftRows = Rows;
  static int left_row(int i) { return i; }

  __forceinline__ void add(const Piece (&left)[Rows], const Piece& right) {
#pragma unroll
    for (int i = 0; i < 4 * Rows; ++i)
      at[i / 4] = fmaf(from_bits(left[i / 4].at[i % 4]), from_bits(right.at[i % 4]), at[i / 4]);
  }

  __forceinline__ void store(f32* to, int row_stride) const {
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const f32 total = reduce_in_warp(ReduceOp::sum, at[row], 4);
      if (threadIdx.x % 4 == 0) to[row * row_stride + threadIdx.x % 32 / 4] = total;
    }
  }

  f32 at[Rows] = {};
};

/// One warp's stream of weights. A stage holds one step: `kStepTerms` terms of each column of a strip.
template <class Job>
class WeightRing {
  using S = typename Job::S;
  static constexpr int kWidth = Job::kTile.width, kStages = Job::kTile.stages, kStepPieces = Job::kTile.step_pieces();
  static constexpr int kInPiece = 16 / sizeof(S), kStagePieces = kWidth * kStepPieces, kCopies = kStagePieces / 32;
  static constexpr int kAcross = kWidth / kInPiece;  // the pieces of one term, if columns are neighbours

 public:
  static constexpr int kStepTerms = kStepPieces * kInPiece;

  WeightRing(const Job& job, Piece* rings) : job_(job), ring_(rings + threadIdx.x / 32 * kStages * kStagePieces) {}

  int steps() const { return (job_.terms() + kFewRowsWarps * kStepTerms - 1) / (kFewRowsWarps * kStepTerms); }
  static int first_term(int step) { return (step * kFewRowsWarps + threadIdx.x / 32) * kStepTerms; }

  __forceinline__ void fill() {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) advance();
  }

  /// Until the oldest stage has arrived.
  __forceinline__ static void wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
    __syncwarp();
  }

  /// This lane's piece of the oldest stage: in the `group`th four pieces of the `eighth`th eight columns.
  __forceinline__ Piece piece(int eighth, int group) const {
    const Piece* stage = ring_ + stage_ * kStagePieces;
    const int column = 8 * eighth + lane() / 4;
    if constexpr (Job::kAlongTerms) {
      return stage[place_along(column, 4 * group + lane() % 4)];
    } else if constexpr (kHalf<S>) {
      Piece loaded;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(loaded.at[0]), "=r"(loaded.at[1]), "=r"(loaded.at[2]), "=r"(loaded.at[3])
                   : "r"(u32(__cvta_generic_to_shared(stage + eighth * kStepTerms + 32 * group + lane())))
                   : "memory");
      return loaded;
    } else {
      const Piece* terms = stage + column / 4 * kStepTerms + 16 * group + lane() % 4;
      return {terms[0].at[column % 4], terms[4].at[column % 4], terms[8].at[column % 4], terms[12].at[column % 4]};
    }
  }

  /// Starts to copy the next step over the oldest stage. Terms beyond the last are zeros.
  __forceinline__ void advance() {
    __syncwarp();
    if (tile_ < job_.tiles()) {
      if (step_ == 0) find_columns();
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int copy = lane() + 32 * i, own = Job::kAlongTerms ? copy % kStepPieces * kInPiece : copy / kAcross;
        const int place =
            Job::kAlongTerms ? place_along(copy / kStepPieces, copy % kStepPieces) : place_across(copy % kAcross, own);
        const int term = first_term(step_) + own;
        const bool exists = term < job_.terms();
        const Column<S>& from = columns_[Job::kAlongTerms ? i : 0];
        copy_async(ring_ + stage_ * kStagePieces + place,
                   from.first + (exists ? term : 0) * (Job::kAlongTerms ? 1 : from.term_stride), exists);
      }
      if (++step_ == steps()) step_ = 0, ++strip_;
      if (strip_ == job_.strips(tile_)) strip_ = 0, tile_ += gridDim.x;
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
  }

 private:
  static int lane() { return threadIdx.x % 32; }

  /// Odd columns swap their groups of four pieces, which avoids bank conflicts.
  static int place_along(int column, int piece) { return column * kStepPieces + (piece ^ column % 2 * 4); }

  /// Orders the terms so that a transposing read leaves each lane with neighbouring ones.
  static int place_across(int across, int term) {
    constexpr int kInWord = 4 / sizeof(S);
    const int in_group = term % (4 * kInPiece), owner = in_group / kInPiece, word = in_group % kInPiece / kInWord;
    return across * kStepTerms + term - in_group + (4 * word + owner) * kInWord + term % kInWord;
  }

  /// Weights are read once, so they should not push out of L2 what is read again.
  __forceinline__ static void copy_async(Piece* to, const S* from, bool exists) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(u32(__cvta_generic_to_shared(to))),
        "l"(from), "r"(exists ? 16 : 0), "l"(policy)
        : "memory");
  }

  __forceinline__ void find_columns() {
#pragma unroll
    for (int i = 0; i < (Job::kAlongTerms ? kCopies : 1); ++i) {
      const int column = Job::kAlongTerms ? (lane() + 32 * i) / kStepPieces : lane() % kAcross * kInPiece;
      columns_[i] = job_.weights(tile_, strip_, column);
    }
  }

  const Job& job_;
  Piece* ring_;
  int tile_ = blockIdx.x, strip_ = 0, step_ = 0, stage_ = 0;  // of the next copy
  Column<S> columns_[kCopies];
};

}  // namespace ferry::device
