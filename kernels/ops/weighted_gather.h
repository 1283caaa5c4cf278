// A sparse matrix times a dense one: each *point* of the result is the weighted sum of a few entries of a table, its
// *taps*. As with a convolution, the sum of `points` times that result is linear in each of the three tensors, and its
// derivative by one of them is a bilinear map of the other two. A weight of zero leaves out even an infinite entry.
#pragma once

#include <array>

#include "kernels/runtime/backend.h"
#include "kernels/runtime/buffer.h"

namespace ferry::kernels {

struct WeightedGather {
  /// The table is [batch, channels, entries], the weights [batch, taps, points] and the points [batch, channels,
  /// points].
  enum Role { table, weights, points };

  const char* call;  // names a bad index; a string literal

  /// By role, in any layout, and none empty. The weights are wide. A table that is written is wide too, and holds
  /// zeros; its terms are added in any order.
  std::array<Buffer, 3> tensors;
  Role result;
  Buffer index;  // i64, with the shape of the weights

  /// If there are any, the weights are [batch, taps, 1]. Each point then has the taps from where the one before it ends
  /// to where it does, and the weights cannot be the result.
  const int64_t* ends = nullptr;
};

void weighted_gather(CudaStream& stream, const WeightedGather& job);

}  // namespace ferry::kernels
