#include "kernels/ops/ctc.h"

#include <algorithm>

#include "kernels/cuda/device/params/ctc.cuh"
#include "kernels/cuda/runtime/launch.h"

namespace ferry::kernels {

void sum_alignments(CudaStream& stream, const CtcAlignments& job) {
  const int64_t width = job.emissions.shape[2];
  cuda::launch(stream, "ops/ctc.cuh", cuda::instance("sum_alignments", job.emissions.dtype),
               {.grid = {job.emissions.shape[1]}, .block = {std::min<int64_t>(ceil_div(width, 32) * 32, 512)}},
               device::CtcParams{.emissions = cuda::checked(stream, job.emissions.data),
                                 .may_skip = cuda::checked(stream, job.may_skip),
                                 .durations = cuda::checked(stream, job.durations),
                                 .labels = cuda::checked(stream, job.labels),
                                 .arrivals = cuda::checked(stream, job.arrivals),
                                 .totals = cuda::checked(stream, job.totals),
                                 .width = width,
                                 .from_end = job.from_end});
}

}  // namespace ferry::kernels
