// The parameters of device/ops/ctc.cuh, as in kernels/ops/ctc.h.
#pragma once

#include "kernels/cuda/device/params/pointer.cuh"

namespace ferry::device {

struct CtcParams {
  InPointer emissions, may_skip, durations, labels;
  OutPointer arrivals, totals;
  i64 width;  // the states of the longest target
  bool from_end;
};

}  // namespace ferry::device
