// The forward algorithm of Graves et al., "Connectionist Temporal Classification" (2006). A block takes one sample. Its
// threads divide the states of a step, and meet before the next.
#pragma once

#include "kernels/cuda/device/common/common.cuh"
#include "kernels/cuda/device/params/ctc.cuh"
#include "kernels/ops/ctc_step.h"

namespace ferry::device {

template <class W>
__global__ void __launch_bounds__(512) sum_alignments(const __grid_constant__ CtcParams p) {
  constexpr int kAhead = 4;  // steps
  const W* emissions = p.emissions;
  const bool* may_skip = p.may_skip;
  const i64 *durations = p.durations, *labels = p.labels;
  f64* arrivals = p.arrivals;
  W* totals = p.totals;
  const i64 sample = blockIdx.x, first = sample * p.width;
  if (labels[sample] > p.width / 2) return;
  const CtcPaths<W> paths{.emissions = emissions + first,
                          .arrivals = arrivals + first,
                          .may_skip = may_skip + first,
                          .step_stride = gridDim.x * p.width,
                          .steps = durations[sample],
                          .states = 2 * labels[sample] + 1,
                          .from_end = p.from_end};
  for (i64 step = 0; step < paths.steps; ++step) {
    for (i64 state = threadIdx.x; state < paths.states; state += blockDim.x) {
      const W* soon = paths.emissions + paths.place(minimum(step + kAhead, paths.steps - 1), state);
      asm volatile("prefetch.global.L1 [%0];" ::"l"(soon));
      paths.arrivals[paths.place(step, state)] = paths.arrival(step, state);
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) totals[sample] = paths.total();
}

}  // namespace ferry::device
