// The sums over all alignments of CTC, in log space: kernels/ops/ctc_step.h for each step of each sample.
#pragma once

#include "kernels/runtime/backend.h"
#include "kernels/runtime/buffer.h"

namespace ferry::kernels {

/// All are dense. A sample has the states of its labels with a blank before, between and after them.
struct CtcAlignments {
  Buffer emissions;                   // [steps, batch, states], f32 or f64; the batch is not empty
  const bool* may_skip;               // [batch, states]
  const int64_t *durations, *labels;  // [batch]: each sample's steps, at most all; and its number of labels
  bool from_end;

  // Both hold -inf, which stays where a sample has no step, no state or no alignment.
  double* arrivals;  // shaped like the emissions
  void* totals;      // [batch], in their dtype
};

void sum_alignments(CpuStream& stream, const CtcAlignments& job);
void sum_alignments(CudaStream& stream, const CtcAlignments& job);

}  // namespace ferry::kernels
