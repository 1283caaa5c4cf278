// The parameters of device/ops/few_queries.cuh. The host includes this file too.
#pragma once

#include "kernels/cuda/device/params/pointer.cuh"

namespace ferry::device {

constexpr int kFewQueriesThreads = 256;
constexpr int kMostInCluster = 8;

/// A block's heads times the threads that share a key. With more, its partials outgrow shared memory.
constexpr int kMostLanesOfHeads = 64;

/// The keys that a thread loads at once.
constexpr int kKeysAtOnce = 4;

/// The floats of one query's attention over some of its keys, if `lanes` threads share a key.
constexpr int partial_floats(int lanes) { return 8 * lanes + 4; }

/// [batch, key heads, query heads of a group, rows, columns]. A stride is 0 where the operand is broadcast.
struct HeadsOperand {
  OutPointer data;  // null if it takes no part
  i64 batch, head, member, row, column;
};

struct FewQueriesParams {
  HeadsOperand q, k, v, out, log_sum, bias, mask, key_lengths, document_offsets;
  OutPointer partials;  // null if a query's blocks are one cluster
  int key_heads, group, queries, keys, key_width, value_width, documents;
  int window;  // or 0
  int splits;  // the blocks that share a query's keys
  f32 scale;
  bool causal, align_to_last_key;
};

}  // namespace ferry::device
