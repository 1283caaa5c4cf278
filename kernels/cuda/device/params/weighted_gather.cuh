// The parameters of device/ops/weighted_gather.cuh.
#pragma once

#include "kernels/cuda/device/common/report.cuh"
#include "kernels/cuda/device/params/pointer.cuh"

namespace ferry::device {

struct WeightedGatherParams {
  struct Strided {
    OutPointer data;
    i64 batch, middle, last;  // its strides
  } table, weights, points, index;
  InPointer ends;  // or null
  i64 channels, entries, taps, point_count;
  i64 threads;
  Reporter reporter;
};

}  // namespace ferry::device
