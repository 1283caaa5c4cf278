// CTC's forward algorithm. Threads divide the samples, and take each step by step.
#include "kernels/ops/ctc.h"

#include "kernels/cpu/runtime/threads.h"
#include "kernels/ops/ctc_step.h"

namespace ferry::kernels {
namespace {

template <class W>
void sum_alignments_of(const CtcAlignments& job, int64_t sample) {
  const int64_t width = job.emissions.shape[2], first = sample * width;
  if (job.labels[sample] > width / 2) return;
  const scalar::CtcPaths<W> paths{.emissions = job.emissions.as<W>() + first,
                                  .arrivals = job.arrivals + first,
                                  .may_skip = job.may_skip + first,
                                  .step_stride = job.emissions.shape[1] * width,
                                  .steps = job.durations[sample],
                                  .states = 2 * job.labels[sample] + 1,
                                  .from_end = job.from_end};
  for (int64_t step = 0; step < paths.steps; ++step) {
    for (int64_t state = 0; state < paths.states; ++state)
      paths.arrivals[paths.place(step, state)] = paths.arrival(step, state);
  }
  static_cast<W*>(job.totals)[sample] = paths.total();
}

}  // namespace

void sum_alignments(CpuStream& /*stream*/, const CtcAlignments& job) {
  const auto of_sample = job.emissions.dtype == f32 ? sum_alignments_of<float> : sum_alignments_of<double>;
  cpu::parallel_for(job.emissions.shape[1], 1, [&](int64_t begin, int64_t end) {
    for (int64_t sample = begin; sample < end; ++sample) of_sample(job, sample);
  });
}

}  // namespace ferry::kernels
