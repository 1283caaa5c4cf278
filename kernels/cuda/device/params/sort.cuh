// The parameters of device/ops/sort.cuh.
#pragma once

#include "kernels/cuda/device/params/pointer.cuh"

namespace ferry::device {

/// A block of sort_tiles or merge_pairs holds a tile.
inline constexpr int kSortThreads = 256, kSortedByThread = 8, kSortTile = kSortThreads * kSortedByThread;

/// How many runs merge_by_ranks joins.
inline constexpr int kRankedWays = 16;

/// One pass of the sort.
struct SortParams {
  InPointer from;      // the values, or the runs of the pass before
  OutPointer runs;     // [rows, columns], which every pass but the last writes
  OutPointer indices;  // [rows, kept], for the last pass; null in the others
  i64 rows, columns, kept;
  i64 run;  // the length of the runs that sort_tiles makes, or that a merge reads
  bool descending;
};

}  // namespace ferry::device
