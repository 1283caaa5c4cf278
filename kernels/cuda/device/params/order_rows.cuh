// The parameters of device/ops/order_rows.cuh.
#pragma once

#include "kernels/cuda/device/params/pointer.cuh"

namespace ferry::device {

inline constexpr int kOrderThreads = 256, kRankedByWarp = 8, kClearedByThread = 4;

/// (size + 1) * rows fits in 32 bits.
struct OrderRowsParams {
  InPointer index;
  OutPointer order;
  u32 rows, size;  // valid ids are below `size`
  u32 ranking_blocks;
  OutPointer cleared;
  i64 cleared_packs;  // of 16 bytes
};

}  // namespace ferry::device
