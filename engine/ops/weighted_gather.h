// Weighted sums of a table's entries, which on a GPU are never gathered one by one. See kernels/ops/weighted_gather.h.
#pragma once

#include <ferry/tensor.h>

namespace ferry {

struct WeightedTaps {
  const char* call;  // a string literal
  Tensor index;      // i64 [batch, taps, points]
  Tensor weights;    // of that shape, in the table's wide dtype

  /// If defined, the others have one point, and this i64 list cuts its taps into runs: it says where each ends.
  /// Each run is a point of the result, and is given to the GPU unchecked, so the ends must be from 0 to `taps`.
  Tensor ends = {};

  /// [batch, channels, points] as `dtype`, from a floating [batch, channels, entries]. The channels are innermost in
  /// memory if there are `ends`.
  Tensor sum(const Tensor& table, DType dtype) const;
};

}  // namespace ferry
