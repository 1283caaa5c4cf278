// The parameters of sort.cuh and radix_sort.cuh in device/ops/.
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

/// A digit is a byte, and a block has a thread for each of its values.
inline constexpr int kDigitValues = 256;

/// The entries that each thread has of a tile, which must fit in shared memory.
constexpr int radix_rounds(int key_bytes) { return key_bytes == 4 ? 16 : 12; }

struct RadixSortParams {
  InPointer values;
  OutPointer result;         // [rows, kept]: indices, or values
  OutPointer keys, origins;  // [2, rows, columns]: keys, and the u32 column that each came from
  // These three start as zeros.
  OutPointer published;   // u64 [rows, tiles, kDigitValues]
  OutPointer histograms;  // u32 [rows, digits, kDigitValues]
  OutPointer taken;       // u32 [rows, digits]: how many tiles of a pass have a block
  i64 rows, columns, kept;
  u32 tiles;  // of a row
  i32 digit;
  bool descending;
};

}  // namespace ferry::device
