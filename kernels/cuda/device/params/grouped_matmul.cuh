// The parameters of device/ops/grouped_matmul.cuh.
#pragma once

#include "kernels/cuda/device/common/tiles.cuh"
#include "kernels/cuda/device/params/pointer.cuh"

namespace ferry::device {

/// A block makes a patch of 2 x 4 tiles, with a warpgroup for each row of tiles.
struct GroupedPatch {
  static constexpr int kDown = 2, kAcross = 4, kStages = 4;
  static constexpr int kRows = kDown * kTileSide, kColumns = kAcross * kTileSide, kThreads = kDown * kWarpgroupThreads;

  /// The stages of the operands, and the barriers.
  static constexpr int kSharedBytes = kStages * (kDown + kAcross) * kTileBytes + 1024;
};

struct GroupedMatmulParams {
  TensorMap left, right;
  InPointer ends;
  OutPointer out;
  i32 groups, rows, inner, columns;  // `left` is [rows, inner], and `out` has `columns`
};

}  // namespace ferry::device
