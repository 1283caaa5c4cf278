// What the host and the kernels of device/fused/few_rows*.cuh agree on. The host includes this file too.
#pragma once

#include "kernels/cuda/device/common/report.cuh"
#include "kernels/cuda/device/params/pointer.cuh"

namespace ferry::device {

constexpr int kFewRowsWarps = 8, kFewRowsThreads = 32 * kFewRowsWarps;

/// The layout of a block's work and of its shared memory. A *piece* is 16 bytes.
struct FewRowsTile {
  int rows;         // at most
  int width;        // the columns of a strip: 8, 16 or 32
  int stages;       // of each warp's ring
  int left_pieces;  // of each row of the left operand if that is staged in shared memory, or else 0

  /// What a warp takes of each column in one step.
  constexpr int step_pieces() const { return width == 8 ? 16 : 8; }
  constexpr int ring_pieces() const { return kFewRowsWarps * stages * width * step_pieces(); }
  constexpr int sum_pieces() const { return kFewRowsWarps * rows * width / 4; }

  /// Neighbouring rows are read together, so they start in opposite halves of the banks.
  constexpr int left_pitch() const { return left_pieces == 0 ? 0 : (left_pieces + 3) / 8 * 8 + 4; }
  constexpr int shared_bytes() const { return 16 * (ring_pieces() + sum_pieces() + rows * left_pitch()); }
};

struct FewRowsParams {
  InPointer left, right;
  InPointer bias;  // or null
  OutPointer out;
  i64 left_stride;
  i64 right_stride;  // between columns or between terms, whichever is not 1
  int rows, columns, terms;
};

struct FusedFewRowsParams {
  static constexpr int kMostBlocks = 40, kMostPuts = 4;

  OutPointer blocks[kMostBlocks];
  Reporter reporters[kMostPuts];
};

}  // namespace ferry::device
